import functools

import numpy as np
import pytest
import soundfile
import torch
import transformers
from helpers import against
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import samebits as sb
from samebits.tasks.ctc import edit_distance
from samebits.tasks.table import TASKS, parse_task

ON = ["eager", "openblas"]


def same(x):
    return x * 1


def measures(result):
    return {measure.name: measure.value for measure in result.pairs[0].measures}


def test_new_queries_are_tried_against_the_old_index(x):
    found = measures(result := against(same, x, torch.neg, answer="neighbours"))
    assert (found["new queries with another neighbour on a new index"], result.flips) == (0, list(range(8)))
    assert found["new queries with another neighbour on the old index"] == 1


@pytest.mark.parametrize(("answer", "flips"), [("regression", []), ("regression:0.5", [2]), ("regression:2", [])])
def test_a_regression_changes_where_it_leaves_its_tolerance(answer, flips):
    call = sb.Call((torch.arange(4.0)[:, None],), labels=torch.arange(4.0))
    result = against(same, call, lambda x: x + torch.tensor([[0], [0.25], [1], [0]]), answer=answer)
    found = measures(result)
    assert (result.flips, found["difference in a prediction"]) == (flips, 1)
    assert (found["first backend's error on the labels"], found["second backend's error on the labels"]) == (0, 0.3125)


def test_each_row_of_scores_is_a_ranking():
    scores = torch.tensor([[3.0, 2, 1], [3, 2, 1]])
    result = against(same, scores, lambda x: torch.tensor([[9.0, 5, 0], [3, 1, 2]]), answer="ranking")
    assert (result.flips, measures(result)["queries with another best result"]) == ([1], 0)


def test_a_ctc_transcript_does_not_change_with_its_alignment():
    def frames(*rows):
        return nn.functional.one_hot(torch.tensor(rows), 4).float()

    ours, theirs = frames([1, 1, 0, 2, 0], [1, 0, 1, 2, 2]), frames([0, 1, 2, 2, 2], [1, 1, 1, 2, 2])
    result = against(same, ours, lambda x: theirs, answer="ctc")
    assert (result.flips, measures(result)["token error rate"]) == ([1], 1 / 5)


@given(*[st.lists(st.integers(0, 2), max_size=6).map(tuple)] * 2)
def test_the_edit_distance_follows_its_definition(first, second):
    @functools.cache
    def defined(one, other):
        if not (one and other):
            return len(one) + len(other)
        substituted = defined(one[1:], other[1:]) + (one[0] != other[0])
        return min(substituted, defined(one[1:], other) + 1, defined(one, other[1:]) + 1)

    assert edit_distance(np.array(first), np.array(second)) == defined(first, second)


def test_a_hugging_face_ctc_model_hears_sounds_of_any_length(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    front = {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**sizes, **front)).save_pretrained(tmp_path / "model")
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path / "model")
    for length in (50, 4000, 6000):
        soundfile.write(tmp_path / f"{length}.wav", np.sin(np.arange(length) ** 1.1), 16000)
    model = sb.load_model(tmp_path / "model")
    result = sb.compare(model, tmp_path, ON)
    assert (result.ok, result.answer, result.samples) == (True, "ctc", 3)
    assert against(model, tmp_path, lambda sound: model.module(sound.flip(1))).verdict == "fault"


def test_a_function_may_answer_with_texts_of_any_length(x):
    result = against(
        same, x, lambda x: x.index_fill(0, torch.tensor(5), 9), answer=lambda y: [str(row.max()) for row in y]
    )
    assert (result.flips, result.pairs[0].flip_rate.total) == ([5], 8)


def test_labels_that_give_no_accuracy_are_mentioned(mlp, x):
    assert "labels gave no accuracy" in str(sb.compare(mlp, sb.Call((x,), labels=torch.zeros(8, 3)), ON))


@pytest.mark.parametrize(
    "name", ["topk:3", "threshold:0.25", "masks:last", "boxes:0.3+sigmoid", "ctc:31", "stream:1=h"]
)
def test_a_tasks_name_reads_back(name):
    assert parse_task(name).name == name


def test_each_task_has_a_word_of_its_own():
    assert len({kind.form.partition(":")[0] for kind in TASKS}) == len(TASKS)


@pytest.mark.parametrize("answer", ["neighbours", "ranking", "regression:1", "span", "boxes", "none"])
@pytest.mark.parametrize("command", [sb.search, sb.scan, sb.guard])
def test_commands_that_need_a_margin_say_that_a_task_has_none(mlp, x, command, answer):
    with pytest.raises(sb.UsageError, match="no margin"):
        command(mlp, x, ON, answer=answer)


def test_harden_counts_the_answers_of_any_task(mlp, x):
    result = sb.harden(mlp, x, ["eager", "eager:dtype=bf16"], defences=["exact"], answer="regression:1e-4", budget=0.1)
    assert result.undefended.flips.count == 8


def test_a_nan_sample_hides_no_changed_neighbour(x):
    x[3] = torch.nan
    assert against(same, x, torch.neg, answer="neighbours").flips == [0, 1, 2, 4, 5, 6, 7]


@pytest.mark.parametrize(("answer", "width"), [("neighbours", 8), ("ranking", 1)])
def test_equal_samples_may_change_places(answer, width):
    rows = torch.randn(4, width).repeat(3, 1)
    result = against(same, rows, lambda x: x + 1e-4 * torch.randn_like(x), answer=answer)
    assert (result.flips, result.pairs[0].flip_rate.total) == ([], 12)


def test_a_regression_reads_every_head(x):
    assert against(lambda x: (x * 1, x * 2), x, lambda x: (x, x * 3), answer="regression:0.5").flips == list(range(8))


def test_a_comparison_takes_the_recorded_answer(mlp, x, tmp_path):
    sb.record(mlp, x, "eager:dtype=bf16", tmp_path / "run", answer="regression:1e-05")
    result = sb.compare(mlp, None, [f"recorded:file={tmp_path / 'run'}", "eager"])
    assert (result.answer, len(result.flips)) == ("regression:1e-05", 8)


def test_integers_need_an_integer_output(mlp, x):
    with pytest.raises(sb.UsageError, match="no integer output"):
        sb.compare(mlp, x, ON, answer="integers")
