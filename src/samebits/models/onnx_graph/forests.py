"""Tree ensembles. A split compares the input's own bits with its threshold, in NumPy, where nothing is widened."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samebits.models.onnx_graph.classical import as_rows, chosen, like, ml_operator, transformed
from samebits.models.onnx_graph.table import at_least_single, require, running_error, with_error

_MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER")
_TESTS = (np.less_equal, np.less, np.greater_equal, np.greater, np.equal, np.not_equal)
_MEMBER = _MODES.index("BRANCH_MEMBER")
_AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")


@dataclass(frozen=True)
class _Forest:
    """Arrays over the nodes of all trees. A root or child below zero is the leaf `~child`."""

    roots: Any
    modes: Any
    features: Any
    thresholds: Any
    if_true: Any
    if_false: Any
    missing_is_true: Any
    members: dict[int, Any]
    """The set of values of each node that tests for membership."""
    weights: Any
    """(leaves, targets), and NaN where a leaf says nothing of a target."""

    def _leaves(self, rows: Any) -> Any:
        """The leaf that each sample reaches: (trees, samples)."""
        places = np.repeat(self.roots[:, None], len(rows), 1)
        for _ in range(len(self.modes) + 1):
            trees, samples = np.nonzero(places >= 0)
            if not len(trees):
                return ~places
            nodes = places[trees, samples]
            values, modes = rows[samples, self.features[nodes]], self.modes[nodes]
            passed = np.isnan(values) & self.missing_is_true[nodes]
            for mode in set(np.unique(modes)) - {_MEMBER}:
                passed |= (modes == mode) & _TESTS[mode](values, self.thresholds[nodes])
            for node in np.unique(nodes[modes == _MEMBER]):
                passed[nodes == node] |= np.isin(values[nodes == node], self.members[node])
            places[trees, samples] = np.where(passed, self.if_true[nodes], self.if_false[nodes])
        raise ValueError("a tree of the ONNX file has a cycle")

    def votes(self, x: Tensor) -> Any:
        """(trees, samples, targets), and NaN where a tree says nothing."""
        rows = at_least_single(as_rows(x)).numpy(force=True)
        return self.weights[self._leaves(rows if x.is_floating_point() else rows.astype(np.float32))]


def _aggregated(votes: Any, how: str, x: Tensor, single: torch.dtype) -> Tensor:
    """(samples, targets), in float64 for such inputs."""
    typed = x if x.dtype == torch.float64 else x.new_empty(0, dtype=single)
    if how in ("MIN", "MAX"):
        return like(np.nan_to_num((np.fmin if how == "MIN" else np.fmax).reduce(votes)), typed)
    votes = np.nan_to_num(votes).astype(np.float64 if typed.dtype == torch.float64 else np.float32)
    # A forest's votes are often equal, so that a running sum rounds the same way again and again.
    total = with_error(like(votes, typed).sum(0), abs(running_error(votes)).max(0))
    return total / len(votes) if how == "AVERAGE" else total


def _weights(leaves: Any, targets: Any, values: Any, shape: tuple[int, int]) -> Any:
    weights = np.full(shape, np.nan, values.dtype)
    weights[leaves, targets] = 0
    np.add.at(weights, (leaves, targets), values)
    return weights


def _either(tables: dict[str, Any], name: str) -> Any:
    return tables.get(f"{name}_as_tensor", tables.get(name, np.zeros(0, np.float32)))


def _missing_is_true(tables: dict[str, Any]) -> Any:
    return tables.get("nodes_missing_value_tracks_true", np.zeros(len(tables["nodes_modes"]))).astype(bool)


def _listed_forest(tables: dict[str, Any], kind: str, targets: int) -> _Forest:
    """From the first versions' attributes, which list leaves among the nodes and number them within each tree."""
    trees, is_leaf = tables["nodes_treeids"], tables["nodes_modes"] == "LEAF"
    places = {
        key: place for place, key in enumerate(zip(trees.tolist(), tables["nodes_nodeids"].tolist(), strict=True))
    }

    def find(tree_ids: Any, node_ids: Any) -> Any:
        return np.array([places[key] for key in zip(tree_ids.tolist(), node_ids.tolist(), strict=True)], np.int64)

    def marked(nodes: Any) -> Any:
        return np.where(is_leaf[nodes], ~nodes, nodes)

    if_true, if_false = (
        marked(find(trees, np.where(is_leaf, tables["nodes_nodeids"], tables[f"nodes_{side}nodeids"])))
        for side in ("true", "false")
    )
    leaves = find(tables[f"{kind}_treeids"], tables[f"{kind}_nodeids"])
    return _Forest(
        marked(np.sort(np.unique(trees, return_index=True)[1])),
        np.array([0 if mode == "LEAF" else _MODES[:_MEMBER].index(mode) for mode in tables["nodes_modes"]]),
        tables["nodes_featureids"],
        _either(tables, "nodes_values"),
        if_true,
        if_false,
        _missing_is_true(tables),
        {},
        _weights(leaves, tables[f"{kind}_ids"], _either(tables, f"{kind}_weights"), (len(trees), targets)),
    )


@ml_operator("TreeEnsembleRegressor")
def _regressor(
    x: Tensor,
    *,
    single: torch.dtype,
    cache: dict[str, Any],
    n_targets: int,
    aggregate_function: str = "SUM",
    post_transform: str = "NONE",
    **tables: Any,
) -> Tensor:
    require(n_targets > 1 or post_transform == "NONE", "a transform of one target")
    if "forest" not in cache:
        cache["forest"] = _listed_forest(tables, "target", n_targets)
    scores, base = _aggregated(cache["forest"].votes(x), aggregate_function, x, single), _either(tables, "base_values")
    return transformed(scores + like(base, scores) if len(base) else scores, post_transform).to(single)


@ml_operator("TreeEnsembleClassifier")
def _classifier(
    x: Tensor,
    *,
    single: torch.dtype,
    cache: dict[str, Any],
    classlabels_int64s: Any = None,
    classlabels_strings: Any = None,
    post_transform: str = "NONE",
    **tables: Any,
) -> list[Any]:
    labels = classlabels_strings if classlabels_int64s is None else classlabels_int64s
    if "forest" not in cache:
        cache["forest"] = _listed_forest(tables, "class", len(labels))
    scores, base = _aggregated(cache["forest"].votes(x), "SUM", x, single), _either(tables, "base_values")
    if len(labels) != 2:
        scores = scores + like(base, scores) if len(base) else scores
        return [chosen(scores.argmax(1), labels), transformed(scores, post_transform).to(single)]
    # With two classes, converters write only the second one's score: a probability, or else a margin.
    require(not tables["class_ids"].any() and len(base) < 2, "two classes whose scores are laid out in this way")
    require(post_transform in ("NONE", "LOGISTIC"), f"one score for two classes and the transform {post_transform}")
    score = scores[:, 0] + (like(base, scores) if len(base) else 0)
    is_probability = bool((_either(tables, "class_weights") >= 0).all()) and post_transform == "NONE"
    both = torch.stack([1 - score if is_probability else -score, score], 1)
    return [chosen((score > 0.5 * is_probability).long(), labels), transformed(both, post_transform).to(single)]


@ml_operator("TreeEnsemble")
def _ensemble(
    x: Tensor,
    *,
    cache: dict[str, Any],
    n_targets: int,
    aggregate_function: int = 1,
    post_transform: int = 0,
    **tables: Any,
) -> Tensor:
    require(n_targets > 1 or not post_transform, "a transform of one target")
    if "forest" not in cache:
        if_true, if_false = (
            np.where(tables[f"nodes_{side}leafs"], ~tables[f"nodes_{side}nodeids"], tables[f"nodes_{side}nodeids"])
            for side in ("true", "false")
        )
        modes, listed, leaves = tables["nodes_modes"], tables.get("membership_values", []), tables["leaf_targetids"]
        sets = [part[~np.isnan(part)] for part in np.split(listed, np.flatnonzero(np.isnan(listed)))]
        cache["forest"] = _Forest(
            tables["tree_roots"],
            modes,
            tables["nodes_featureids"],
            tables["nodes_splits"],
            if_true,
            if_false,
            _missing_is_true(tables),
            dict(zip(np.flatnonzero(modes == _MEMBER).tolist(), sets, strict=False)),
            _weights(np.arange(len(leaves)), leaves, tables["leaf_weights"], (len(leaves), n_targets)),
        )
    scores = _aggregated(cache["forest"].votes(x), _AGGREGATES[aggregate_function], x, torch.float32)
    return transformed(scores, _TRANSFORMS[post_transform]).to(x.dtype)
