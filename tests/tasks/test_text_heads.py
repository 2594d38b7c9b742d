import json

import pytest
import torch
import transformers
from helpers import against, faults
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import samebits as sb
from samebits.tasks.driving import Batch
from samebits.tasks.spans import Spans

ON = ["eager", "eager:batch=1"]
TEXTS = ["w3 w4 w5", "w6 w7 w8 w9 w3 w10", "w11 w12", "w13 w14 w13 w14 w13"]
PAIRS = [{"prompt": query, "text_pair": text} for query in ("w20 w21", "w22") for text in TEXTS]


@pytest.fixture(scope="module")
def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(32)}, "w2"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing("w1 $A w1", "w1 $A w1 $B:1 w1:1", [("w1", 1)])
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", model_input_names=names)


@pytest.fixture
def saved(tmp_path, tokenizer):
    def save(kind, **settings):
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.BertConfig(vocab_size=32, initializer_range=0.5, **sizes, **settings)
        for part in (getattr(transformers, f"Bert{kind}")(config), tokenizer):
            part.save_pretrained(tmp_path)
        return tmp_path

    return save


def measures(result):
    return {measure.name: measure for measure in result.pairs[0].measures}


@pytest.mark.parametrize(
    ("kind", "settings", "prompts", "answer"),
    [
        ("ForTokenClassification", {"num_labels": 5}, TEXTS, "tags"),
        ("ForQuestionAnswering", {}, PAIRS, "span"),
        ("ForSequenceClassification", {"num_labels": 1}, PAIRS, "ranking"),
        ("ForSequenceClassification", {"num_labels": 3}, PAIRS, "argmax"),
        ("ForSequenceClassification", {"num_labels": 1}, TEXTS, "regression"),
        ("ForSequenceClassification", {"problem_type": "multi_label_classification"}, TEXTS, "threshold:0.0"),
        ("Model", {}, TEXTS, "neighbours"),
    ],
)
def test_each_head_has_its_task_in_a_comparison_and_a_recording(saved, tmp_path, kind, settings, prompts, answer):
    model = sb.load_model(saved(kind, **settings))
    result = sb.compare(model, prompts, ON)
    assert (result.ok, result.answer, result.samples) == (True, answer, len(prompts))
    assert against(model, prompts, lambda input_ids, **_: model.module(input_ids)).verdict == "fault"
    for name, backend in zip("ab", ON, strict=True):
        sb.record(model, prompts, backend, tmp_path / name)
    recorded = [f"recorded:file={tmp_path / name}" for name in "ab"]
    assert sb.compare(model, prompts, [recorded[0], "eager"], limit=3).ok
    alone = sb.compare(None, None, recorded)
    assert (alone.ok, alone.answer, alone.pairs[0].flip_rate) == (True, answer, result.pairs[0].flip_rate)


def test_a_pair_reaches_the_model_as_its_tokenizer_joins_it(saved, tokenizer):
    model, seen = sb.load_model(saved("ForSequenceClassification")), []
    against(model, PAIRS[:1], lambda **keywords: seen.append(keywords) or model.module(**keywords))
    assert {name: values[0].tolist() for name, values in seen[0].items()} == dict(tokenizer("w20 w21", TEXTS[0]))


def test_a_model_of_single_texts_refuses_a_pair(saved):
    with pytest.raises(sb.UsageError, match="second text in prompt 0"):
        sb.compare(saved("Model"), PAIRS, ON)


def test_tags_are_counted_over_the_tokens_without_the_padding(saved):
    model = sb.load_model(saved("ForTokenClassification", num_labels=5))

    def served(**keywords):
        logits = model.module(**keywords).logits
        logits[2, 1] *= -1
        return logits.masked_fill(keywords["attention_mask"][..., None] == 0, 7)

    result = against(model, TEXTS, served)
    assert (result.flips, str(measures(result)["tokens with another tag"])) == ([2], "4.17% (1 of 24)")


def test_the_best_span_lies_in_the_passage_and_ends_after_it_starts(saved):
    model = sb.load_model(saved("ForQuestionAnswering"))
    encoded = model.text.read(sb.inputs.prompts.Prompt("", "w20 w21", pair="w6 w7 w8 w9", answer="w7 w8"))
    batch = Batch(sb.Call(), [0], prompts=[encoded])
    starts, ends = torch.tensor([[9.0, 9, 9, 9, 0, 2, 0, 2.5, 9]]), torch.tensor([[9.0, 9, 9, 9, 1.5, 0, 1, 0, 9]])
    read = Spans().read({"start_logits": starts, "end_logits": ends}, batch, dict)
    assert (Spans().answers(read).tolist(), Spans().correct(read, batch).tolist()) == ([[5, 6]], [True])
    with pytest.raises(sb.UsageError, match="no passage"):
        sb.compare(model, TEXTS, ON)


def test_a_reranker_is_judged_by_the_order_within_each_query(saved):
    model = sb.load_model(saved("ForSequenceClassification", num_labels=1))

    def moved(change):
        return against(model, PAIRS, lambda **keywords: change(model.module(**keywords).logits))

    assert moved(lambda scores: scores + 100 * (torch.arange(8)[:, None] > 3)).flips == []
    result = moved(lambda scores: torch.cat([scores[:4], -scores[4:]]))
    assert (result.flips, measures(result)["Kendall's tau of a query's order"].value) == ([4, 5, 6, 7], -1)


@pytest.mark.parametrize("mode", ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"])
def test_a_sentence_transformer_is_a_model_with_its_own_pooling_and_truncation(saved, tmp_path, mode):
    library = pytest.importorskip("sentence_transformers")
    folder = saved("Model")
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": 16, "pooling_mode": mode}))
    steps = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]
    modules = [{"name": kind, "path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in steps]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "sentence_bert_config.json").write_text('{"max_seq_length": 6}')
    own = library.SentenceTransformer(str(folder), device="cpu").eval()
    for model in (own, folder):
        result = against(model, TEXTS, lambda **_: own.encode(TEXTS))
        assert (result.ok, "2 of 4 texts were cut" in str(result)) == (True, True)
    assert faults(against(own, TEXTS, lambda **_: -own.encode(TEXTS))) == [("served", "values")]
