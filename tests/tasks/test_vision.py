import pytest
import torch
import transformers
from helpers import against, faults
from PIL import Image
from torch import nn

import samebits as sb
from samebits.tasks.detection import Detection
from samebits.tasks.driving import Batch

ON = ["eager", "openblas"]
BOXES = torch.tensor([[0.0, 0, 10, 10], [20, 20, 30, 30], [0, 20, 10, 40]])
SCORES, CLASSES = torch.tensor([0.9, 0.8, 0.7]), torch.tensor([1, 2, 1])


def measures(result):
    return {measure.name: measure.value for measure in result.pairs[0].measures}


def agreement(first, second, task=Detection()):  # noqa: B008
    batch = Batch(sb.Call(), [0])
    return task.compare(*(task.read(sb.Call(side).tensors, batch, dict) for side in (first, second)), batch)


@pytest.mark.parametrize(
    ("boxes", "classes", "changed"),
    [
        (BOXES.flip(0), CLASSES.flip(0), False),
        (BOXES + 1, CLASSES, False),
        (BOXES + 4, CLASSES, True),
        (BOXES, CLASSES.roll(1), True),
        (BOXES[:2], CLASSES[:2], True),
        (BOXES[[0, 0, 1]], CLASSES[[0, 0, 1]], True),
        (BOXES[:0], CLASSES[:0], True),
    ],
)
def test_boxes_are_matched_in_any_order_by_class_and_overlap(boxes, classes, changed):
    found = agreement((BOXES, SCORES, CLASSES), (boxes, SCORES[: len(boxes)], classes))
    assert found.changed.tolist() == [changed]


def test_only_boxes_above_the_threshold_count():
    rows = torch.cat([BOXES, SCORES[:, None], CLASSES[:, None]], 1)
    assert [agreement((rows,), (rows[:2],), Detection(limit)).changed.item() for limit in (0.6, 0.75)] == [True, False]


def test_a_list_of_dicts_has_an_answer_for_each_image():
    def detect(images, dropped=0):
        return [
            {"boxes": BOXES[: 3 - dropped * place] + image.mean(), "scores": SCORES[: 3 - dropped * place] * 1}
            for place, image in enumerate(images)
        ]

    result = against(detect, torch.rand(2, 3, 4, 4), lambda images: detect(images, 1))
    assert (result.answer, result.flips, measures(result)["boxes lost"]) == ("boxes", [1], pytest.approx(1 / 6))
    assert faults(result) == [("served", "shape")]


def pictures(folder, model, processor):
    model.save_pretrained(folder / "model")
    processor.save_pretrained(folder / "model")
    for size in (40, 50):
        Image.fromarray(torch.randint(256, (45, size), dtype=torch.uint8).numpy()).save(folder / f"{size}.png")
    return sb.load_model(folder / "model")


def test_a_hugging_face_detector(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.YolosConfig(image_size=[32, 32], num_detection_tokens=6, initializer_range=0.5, **sizes)
    processor = transformers.YolosImageProcessor(size={"shortest_edge": 32, "longest_edge": 32})
    model = pictures(tmp_path, transformers.YolosForObjectDetection(config), processor)
    result = sb.compare(model, tmp_path, ON, answer="boxes:0.01")
    assert (sb.compare(model, tmp_path, ON).answer, result.ok, result.pairs[0].measures[0].total) == ("boxes", True, 12)

    def swapped_axes(pixels):
        output = model.module(pixels)
        output.pred_boxes = output.pred_boxes[..., [1, 0, 3, 2]]
        return output

    wrong = against(model, tmp_path, swapped_axes, answer="boxes:0.01")
    assert (wrong.verdict, wrong.flips) == ("fault", [0, 1])
    for command in (sb.search, sb.scan, sb.guard):
        with pytest.raises(sb.UsageError, match="boxes has no margin"):
            command(model, tmp_path, ON)


def test_a_hugging_face_segmenter(tmp_path):
    sizes = {
        "depths": [1],
        "sr_ratios": [1],
        "hidden_sizes": [8],
        "patch_sizes": [7],
        "strides": [4],
        "mlp_ratios": [1],
    }
    config = transformers.SegformerConfig(num_encoder_blocks=1, num_attention_heads=[1], num_labels=3, **sizes)
    processor = transformers.SegformerImageProcessor(size={"height": 32, "width": 32})
    result = sb.compare(
        pictures(tmp_path, transformers.SegformerForSemanticSegmentation(config), processor), tmp_path, ON
    )
    assert (result.ok, result.answer, result.pairs[0].measures[0].total) == (True, "masks", 2 * 8 * 8)


@pytest.mark.parametrize(("answer", "axis"), [("argmax", 1), ("masks", 1), ("masks:last", 3)])
def test_a_mask_changes_where_a_pixels_class_does(answer, axis):
    logits = torch.zeros(2, 3, 4, 5)
    logits[:, 0] = 1
    other = logits.clone()
    other[1, 2, 0, :2] = 2
    result = against(lambda x: x * 1, logits.movedim(1, axis), lambda x: other.movedim(1, axis), answer=answer)
    assert (result.flips, measures(result)["pixels changed"]) == ([1], 2 / 40)


@pytest.mark.parametrize(("low", "high"), [(-3.0, 3.0), (0.2, 0.8)])
def test_one_channel_is_a_binary_mask(low, high):
    mask = torch.full((2, 1, 2, 2), low)
    assert against(lambda x: x * 1, mask, lambda x: x.index_fill(0, torch.tensor(1), high), answer="masks").flips == [1]


def test_the_search_splits_one_pixel_and_the_guard_mends_it():
    model = nn.Sequential(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 3, 3)).eval()
    images, on = torch.randint(256, (2, 1, 12, 12), dtype=torch.uint8), ["eager", "eager:dtype=bf16"]
    found = sb.search(model, images, on, answer="masks").chimeras
    inputs = [chimera.input[None] / 255 for chimera in found]
    assert sb.compare(model, inputs, on, answer="masks").flips == [0, 1]
    guarded = sb.guard(model, images / 255, on, answer="masks")
    guarded(inputs[0])
    assert guarded.counts.stepped_in == 1


def test_a_detector_may_be_served_one_image_at_a_time(tmp_path):
    class Detector(nn.Module):
        def forward(self, images):
            return [{"boxes": BOXES + image.mean(), "scores": SCORES * image.max()} for image in images]

    images, file = torch.rand(3, 3, 4, 4), tmp_path / "detector.onnx"
    torch.onnx.export(Detector().eval(), (images[:1],), file, output_names=["boxes", "scores"], verbose=False)
    assert sb.compare(Detector(), images, ["eager", "eager:batch=1", f"onnxruntime:file={file}"]).ok
