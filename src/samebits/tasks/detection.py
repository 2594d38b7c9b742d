"""Object detection: the answer is the set of boxes, matched in any order by class and overlap."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from samebits import trees
from samebits.errors import UsageError
from samebits.results import Measure
from samebits.tasks.driving import Batch
from samebits.tasks.task import Agreement, Task, finite_number, named

SAME_OBJECT = 0.5
"""The IoU from which two boxes of one class are the same detection, as in PASCAL VOC."""
_GROUPS = 7
_QUERY_THRESHOLD = 0.5
_BOXES, _SCORES, _CLASSES = ("boxes", "bboxes"), ("scores",), ("labels", "classes")


@dataclass(frozen=True)
class Detection(Task):
    """Reads DETR's queries, torchvision's list of dicts, boxes with scores and classes, or rows of six numbers."""

    form = "boxes:THRESHOLD"
    description = "the set of detected boxes"
    any_shape = True
    threshold: float | None = None
    """The score above which a box counts. By default every box that the model returns does, and 0.5 for queries."""
    sigmoid: bool = False
    """Whether each query scores its classes one by one. Otherwise the last class of a softmax is "no object"."""

    @classmethod
    def parse(cls, argument: str) -> "Detection":
        words = set(argument.split("+")) - {""}
        (threshold,) = words - {"sigmoid"} or {""}
        return cls(finite_number(threshold) if threshold else None, "sigmoid" in words)

    @property
    def name(self) -> str:
        words = [*([] if self.threshold is None else [str(self.threshold)]), *["sigmoid"] * self.sigmoid]
        return f"boxes:{'+'.join(words)}" if words else "boxes"

    def required(self, outputs: trees.Leaves) -> list[str]:
        known = ("logits", "pred_logits", "pred_boxes", *_BOXES, *_SCORES, *_CLASSES)
        return [path for path in outputs if path.rpartition(".")[2] in known] or list(outputs)

    def read(self, outputs: trees.Leaves, batch: Batch, structure: Callable[[], Any]) -> trees.Leaves:
        """For each image, (boxes, 6): two corners, the score and the class."""
        if not (images := detections(outputs, self.sigmoid)):
            shapes = ", ".join(str(tuple(values.shape)) for values in outputs.values())
            raise UsageError(
                f"There are no boxes among outputs of shape {shapes}: return boxes as (count, 4) with their scores."
            )
        default = -torch.inf if named(outputs, "pred_boxes") is None else _QUERY_THRESHOLD
        threshold = default if self.threshold is None else self.threshold
        return {str(place): boxes[~(boxes[:, 4] <= threshold)] for place, boxes in enumerate(images)}

    def signals(self, outputs: trees.Leaves) -> trees.Leaves:
        """For each image and group of classes, the sums of its boxes' corners, weighted by their squared scores."""
        sums = []
        for boxes in detections(outputs, self.sigmoid):
            weighted = torch.cat([boxes[:, :4], boxes.new_ones(len(boxes), 1)], 1) * boxes[:, 4:5].square()
            sums.append(boxes.new_zeros(_GROUPS, 5).index_add_(0, boxes[:, 5].long() % _GROUPS, weighted))
        return {"boxes": torch.stack(sums)} if sums else {}

    def compare(self, first: trees.Leaves, second: trees.Leaves, batch: Batch) -> Agreement:
        changed, measures = [], list[Measure]()
        for ours, theirs in zip(first.values(), second.values(), strict=True):
            overlaps = _matched_overlaps(ours, theirs)
            changed.append(not len(ours) == len(overlaps) == len(theirs))
            measures += [
                Measure.share("boxes lost", len(ours) - len(overlaps), len(ours)),
                Measure.share("boxes gained", len(theirs) - len(overlaps), len(theirs)),
                *([Measure("IoU of matched boxes", "smallest", float(overlaps.min()))] if len(overlaps) else []),
            ]
        return Agreement(torch.tensor(changed if len(changed) == len(batch.samples) else [any(changed)]), measures)

    def correct(self, outputs: trees.Leaves, batch: Batch) -> Tensor | None:
        return None


def detections(outputs: trees.Leaves, sigmoid: bool = False) -> list[Tensor]:
    """For each image, (boxes, 6). Empty if the outputs are no detector's."""
    logits, centred = named(outputs, "logits", "pred_logits"), named(outputs, "pred_boxes")
    if logits is not None and centred is not None and logits.ndim == 3 and centred.shape == (*logits.shape[:2], 4):
        best = (logits.double().sigmoid() if sigmoid else logits.double().softmax(-1)[..., :-1]).max(-1)
        middle, size = centred.double().chunk(2, -1)
        return list(torch.cat([middle - size / 2, middle + size / 2, torch.stack([*best], -1)], -1))
    groups: dict[str, trees.Leaves] = {}
    for path, values in outputs.items():
        groups.setdefault(path.rpartition(".")[0], {})[path] = values
    return [image for group in groups.values() for image in _listed(group)]


def _listed(outputs: trees.Leaves) -> Iterator[Tensor]:
    """From outputs that lie side by side in one tuple or dict, for one image or with the images first."""
    tables = {path: values for path, values in outputs.items() if values.ndim in (2, 3) and 3 < values.shape[-1] < 7}
    if (boxes := named(tables, *_BOXES)) is None and (boxes := next(iter(tables.values()), None)) is None:
        return
    columns = {path: values for path, values in outputs.items() if values.shape == boxes.shape[:-1]}
    table = torch.zeros(*boxes.shape[:-1], 6, dtype=torch.float64)
    table[..., 4], table[..., : boxes.shape[-1]] = 1, boxes
    for place, names, floating in ((4, _SCORES, True), (5, _CLASSES, False)):
        unnamed = next((values for values in columns.values() if values.is_floating_point() == floating), None)
        if (column := named(columns, *names)) is not None or (column := unnamed) is not None:
            table[..., place] = column
    yield from table if table.ndim == 3 else [table]


def _matched_overlaps(first: Tensor, second: Tensor) -> Tensor:
    """The IoU of each pair of boxes that are the same detection, in the matching that pairs most."""
    from scipy.optimize import linear_sum_assignment

    one, other = first[:, None], second[None]
    sides = torch.minimum(one[..., 2:4], other[..., 2:4]) - torch.maximum(one[..., :2], other[..., :2])
    shared = sides.clamp(min=0).prod(-1)
    areas = (one[..., 2:4] - one[..., :2]).prod(-1) + (other[..., 2:4] - other[..., :2]).prod(-1)
    # A box without area, as pads a list of fixed length, overlaps nothing and yet is itself.
    same_place = torch.isclose(one[..., :4], other[..., :4], rtol=1e-3, equal_nan=True).all(-1)
    overlaps = torch.where(shared > 0, shared / (areas - shared), same_place.double()).nan_to_num(0)
    overlaps *= (one[..., 5] == other[..., 5]) & (overlaps >= SAME_OBJECT)
    matched = overlaps[linear_sum_assignment((overlaps + len(first) * (overlaps > 0)).numpy(), maximize=True)]
    return matched[matched > 0]
