"""The operators of ai.onnx.ml other than trees: preprocessing, linear models and support vector machines.

Their lists of attributes arrive as NumPy arrays, and so does text. The standard says little on these operators. Where
it is silent, they do what the converters write them for, and what runtimes do not agree on is refused.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from samebits.models.onnx_graph.table import F, operator, require


def ml_operator(name: str) -> Callable[[F], F]:
    return operator(f"ai.onnx.ml.{name}")


def as_rows(x: Tensor) -> Tensor:
    """(samples, features), where one sample may come as a vector."""
    return x.reshape(1, -1) if x.ndim < 2 else x.flatten(1)


def like(values: Any, x: Tensor) -> Tensor:
    return torch.as_tensor(values, device=x.device).to(x.dtype)


def chosen(places: Tensor, *options: Any) -> Any:
    """Elements of the one array that is given: a tensor of numbers, or an array of text."""
    values = next(option for option in options if option is not None and len(option))
    picked = np.asarray(values[places.numpy(force=True)])
    return picked if values.dtype == object else torch.from_numpy(picked).to(places.device)


def transformed(scores: Tensor, post_transform: str) -> Tensor:
    """(samples, classes) scores as the node gives them."""
    if post_transform == "NONE":
        return scores
    if post_transform == "LOGISTIC":
        return scores.sigmoid()
    require(post_transform in ("SOFTMAX", "SOFTMAX_ZERO"), f"the transform {post_transform}")
    return scores.masked_fill((scores == 0) & (post_transform == "SOFTMAX_ZERO"), -torch.inf).softmax(1)


def _floats(x: Tensor, single: torch.dtype) -> Tensor:
    return x if x.dtype == torch.float64 else x.to(single)


@ml_operator("Scaler")
def _scale(x: Tensor, *, single: torch.dtype, offset: Any = 0.0, scale: Any = 1.0) -> Tensor:
    x = _floats(x, single)
    return ((x - like(offset, x)) * like(scale, x)).to(single)


@ml_operator("Normalizer")
def _normalise(x: Tensor, *, single: torch.dtype, norm: str = "MAX") -> Tensor:
    """MAX divides by the largest value, and not by the largest magnitude."""
    require(x.ndim <= 2)
    x = _floats(x, single)
    size = x.amax(-1, True) if norm == "MAX" else torch.linalg.vector_norm(x, {"L1": 1, "L2": 2}[norm], -1, True)
    return (x / size.where(size != 0, 1)).to(single)


@ml_operator("Binarizer")
def _binarise(x: Tensor, threshold: float = 0) -> Tensor:
    return (x > threshold).to(x.dtype)


@ml_operator("Imputer")
def _impute(
    x: Tensor,
    imputed_value_floats: Any = None,
    imputed_value_int64s: Any = None,
    replaced_value_float: float = 0,
    replaced_value_int64: int = 0,
) -> Tensor:
    if not x.is_floating_point():
        return like(imputed_value_int64s, x).where(x == replaced_value_int64, x)
    missing = x.isnan() if np.isnan(replaced_value_float) else x == replaced_value_float
    return like(imputed_value_floats, x).where(missing, x)


@ml_operator("ArrayFeatureExtractor")
def _extract(x: Any, places: Tensor) -> Any:
    x = x[None] if x.ndim == 1 else x
    return x[..., places.flatten().tolist()] if isinstance(x, np.ndarray) else x.index_select(-1, places.flatten())


@ml_operator("FeatureVectorizer")
def _join_features(*inputs: Tensor, single: torch.dtype, inputdimensions: Any) -> Tensor:
    parts = zip(map(as_rows, inputs), inputdimensions.tolist(), strict=True)
    return torch.cat([functional.pad(part.to(single), (0, width - part.shape[1])) for part, width in parts], 1)


@ml_operator("OneHotEncoder")
def _one_hot(x: Tensor, *, single: torch.dtype, cats_int64s: Any, zeros: int = 1) -> Tensor:
    hot = x.long()[..., None] == like(cats_int64s, x.long())
    require(zeros or hot.any(-1).all(), "a value that is none of its categories")
    return hot.to(single)


@ml_operator("LabelEncoder")
def _encode_labels(x: Any, *, opset: int, single: torch.dtype, **tables: Any) -> Any:
    require(opset >= 2)
    keys, values = (next(tables[name] for name in tables if name.startswith(part)) for part in ("keys_", "values_"))
    usual = {"O": ("string", "_Unused"), "f": ("float", -0.0)}.get(values.dtype.kind, ("int64", -1))
    default = np.ravel(tables.get("default_tensor", tables.get(f"default_{usual[0]}", usual[1])))
    given = x if isinstance(x, np.ndarray) else x.numpy(force=True)
    # NaN equals no key, not even NaN, but its text does.
    places = {repr(key) if key != key else key: place for place, key in enumerate(keys.tolist())}
    found = [places.get(repr(key) if key != key else key, len(keys)) for key in given.ravel().tolist()]
    encoded = chosen(torch.tensor(found).view(given.shape), np.concatenate([values, default.astype(values.dtype)]))
    return encoded.to(single) if values.dtype == np.float32 else encoded


@ml_operator("ZipMap")
def _zip_map(x: Tensor, classlabels_int64s: Any = None, classlabels_strings: Any = None) -> Tensor:
    """A runtime's list of dicts is compared as (samples, classes), in the order of their keys, which is sorted."""
    labels = classlabels_strings if classlabels_int64s is None else classlabels_int64s
    return as_rows(x)[:, np.argsort(labels).tolist()]


def _linear(x: Tensor, coefficients: Any, intercepts: Any, single: torch.dtype) -> Tensor:
    rows = as_rows(x).to(single)
    bias = None if intercepts is None else like(intercepts, rows)
    return functional.linear(rows, like(coefficients, rows).view(-1, rows.shape[1]), bias)


@ml_operator("LinearRegressor")
def _linear_regressor(
    x: Tensor,
    *,
    single: torch.dtype,
    coefficients: Any,
    intercepts: Any = None,
    post_transform: str = "NONE",
    targets: int = 1,
) -> Tensor:
    require(targets > 1 or post_transform == "NONE", "a transform of one target")
    return transformed(_linear(x, coefficients, intercepts, single), post_transform)


@ml_operator("LinearClassifier")
def _linear_classifier(
    x: Tensor,
    *,
    single: torch.dtype,
    coefficients: Any,
    classlabels_ints: Any = None,
    classlabels_strings: Any = None,
    intercepts: Any = None,
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> list[Any]:
    scores = _linear(x, coefficients, intercepts, single)
    require(scores.shape[1] > 1, "one row of coefficients")
    return [chosen(scores.argmax(1), classlabels_ints, classlabels_strings), transformed(scores, post_transform)]


def _kernel(rows: Tensor, support_vectors: Any, kernel_type: str, kernel_params: Any) -> Tensor:
    """(samples, support vectors)."""
    vectors = like(support_vectors, rows).view(-1, rows.shape[1])
    gamma, offset, degree = (0, 0, 0) if kernel_params is None else kernel_params.tolist()
    if kernel_type == "RBF":
        return torch.stack([(-gamma * (vectors - row).square().sum(1)).exp() for row in rows])
    products = rows @ vectors.T
    if kernel_type == "LINEAR":
        return products
    return (gamma * products + offset) ** degree if kernel_type == "POLY" else (gamma * products + offset).tanh()


@ml_operator("SVMRegressor")
def _svm_regressor(
    x: Tensor,
    *,
    single: torch.dtype,
    coefficients: Any,
    rho: Any,
    kernel_params: Any = None,
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    support_vectors: Any = None,
) -> Tensor:
    require(post_transform == "NONE", f"the transform {post_transform}")
    rows = as_rows(x).to(single)
    rows = _kernel(rows, support_vectors, kernel_type, kernel_params) if n_supports else rows
    scores = _linear(rows, coefficients, rho, single)
    return (2 * (scores > 0) - 1).to(single) if one_class else scores


@ml_operator("SVMClassifier")
def _svm_classifier(
    x: Tensor,
    *,
    single: torch.dtype,
    coefficients: Any,
    rho: Any,
    support_vectors: Any,
    vectors_per_class: Any,
    classlabels_ints: Any = None,
    classlabels_strings: Any = None,
    kernel_params: Any = None,
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Any = (),
    prob_b: Any = (),
) -> list[Any]:
    """As libsvm does it: each pair of classes has a decision function, and votes."""
    require(post_transform == "NONE", f"the transform {post_transform}")
    classes, owners = len(vectors_per_class), np.repeat(np.arange(len(vectors_per_class)), vectors_per_class)
    pairs, table = list(itertools.combinations(range(classes), 2)), coefficients.reshape(classes - 1, -1)
    weights = np.stack(
        [table[second - 1] * (owners == first) + table[first] * (owners == second) for first, second in pairs]
    )
    scores = _linear(_kernel(as_rows(x).to(single), support_vectors, kernel_type, kernel_params), weights, rho, single)
    firsts, seconds = torch.tensor(pairs, device=x.device).T
    votes = functional.one_hot(firsts.where(scores > 0, seconds), classes).sum(1)
    # Of classes with equal votes the first wins, which no rounding changes.
    winners = (votes * classes - torch.arange(classes, device=x.device)).argmax(1)
    labels = chosen(winners, classlabels_ints, classlabels_strings)
    if not len(prob_a):
        return [labels, torch.cat([-scores, scores], 1) if classes == 2 else scores]
    wins = (-(scores * like(prob_a, scores) + like(prob_b, scores))).sigmoid().clamp(1e-7, 1 - 1e-7)
    pairwise = scores.new_zeros(len(scores), classes, classes)
    pairwise[:, firsts, seconds], pairwise[:, seconds, firsts] = wins, 1 - wins
    return [labels, _coupled(pairwise)]


def _coupled(pairwise: Tensor) -> Tensor:
    """Each class's probability, from (samples, classes, classes) chances that one beats another.

    This is libsvm's iteration. It stops long before it has converged, so its stopping rule is part of the result.
    """
    classes = pairwise.shape[1]
    system = torch.diag_embed(pairwise.square().sum(1)) - pairwise * pairwise.mT
    chances = torch.full_like(pairwise[:, 0], 1 / classes)
    unit = torch.eye(classes).to(pairwise)

    def residual() -> Tensor:
        product = (system * chances[:, None]).sum(2)
        return (product * chances).sum(1, True) - product

    for _ in range(100):
        going = residual().abs().amax(1, True) >= 0.005 / classes
        if not going.any():
            break
        for place in range(classes):
            step = residual()[:, place, None] / system[:, place, place, None]
            chances = ((chances + step * unit[place]) / (1 + step)).where(going, chances)
    return chances
