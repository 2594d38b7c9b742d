"""The HTML report's plots and pictures, as data URIs."""

import base64
import io

import matplotlib
import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from torch import Tensor

from samebits.chimeras.results import Pockets
from samebits.comparison.results import Comparison, Pair
from samebits.diagnosis.results import Location, Profile
from samebits.errors import printable
from samebits.inputs.pictures import chimera_png

_MOST_POINTS = 5000
_CELLS = 192


def _uri(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def _axes(x: str, y: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(5.4, 3.3), dpi=150, layout="constrained")
    axes = figure.add_subplot(xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _rendered(figure: Figure, axes: Axes) -> str:
    if axes.get_legend_handles_labels()[0]:
        for text in figure.legend(loc="outside upper left", ncols=3, frameon=False).get_texts():
            text.set_parse_math(False)
    figure.savefig(buffer := io.BytesIO(), format="png", metadata={"Software": None})
    return _uri(buffer.getvalue())


def errors(result: Comparison) -> str | None:
    figure, axes = _axes("sample", "largest error against float64")
    for side, marker in zip(result.sides, "ox+sd^v" * len(result.sides), strict=False):
        shown = [(sample, error) for sample, error in side.errors.items() if 0 < error < np.inf][:_MOST_POINTS]
        if shown:
            axes.semilogy(*zip(*shown, strict=True), marker, label=f" {printable(side.label)}", alpha=0.8, markersize=5)
    axes.locator_params("x", integer=True)
    return _rendered(figure, axes) if axes.lines else None


def margins(pair: Pair) -> str | None:
    gaps, differences = np.array(pair.margins), np.array(pair.differences)
    usable = np.isfinite(gaps) & np.isfinite(differences) & (differences > 0)
    if not usable.any():
        return None
    differences = differences[usable]
    # A logarithmic axis has no zero, so an exact tie sits just below the smallest difference.
    gaps = gaps[usable].clip(differences.min() / 4)
    shown = np.argsort(gaps)[np.unique(np.geomspace(1, len(gaps), 4 * _MOST_POINTS).astype(int) - 1)]
    figure, axes = _axes("difference between the backends", "margin of the answer")
    span = np.array([differences.min() / 5, differences.max() * 5])
    axes.loglog(differences[shown], gaps[shown], ".", alpha=0.6, label="samples")
    axes.fill_between(span, span[0] / 4, 2 * span, color="tab:red", alpha=0.15, label="the answer can change")
    axes.tick_params(which="minor", labelbottom=False)
    axes.set(xlim=span, ylim=(span[0] / 4, None))
    return _rendered(figure, axes)


def pockets(result: Pockets) -> str:
    figure, axes = _axes("distance from the chimera, in ULP", "share of points that conflict")
    distances, rates = list(result.conflicts), list(result.conflicts.values())
    axes.semilogx(distances, [rate.share for rate in rates], "o-")
    axes.fill_between(distances, [rate.low for rate in rates], [rate.high for rate in rates], alpha=0.2)
    axes.set_ylim(0, None)
    return _rendered(figure, axes)


def depth(profile: Profile) -> str | None:
    figure, axes = _axes("layer, in the order of running", "largest difference / typical value")
    for label, style in (("inherited", "-"), ("added", "o")):
        values = np.array([each.relative(getattr(each, label)) for each in profile.layers])
        if (shown := (values > 0) & np.isfinite(values)).any():
            axes.semilogy(np.where(shown, values, np.nan), style, label=label, markersize=3)
    if broken := [place for place, each in enumerate(profile.layers) if each.added == np.inf]:
        axes.plot(
            broken,
            [1] * len(broken),
            "rx",
            label="adds NaN or infinity",
            clip_on=False,
            transform=axes.get_xaxis_transform(),
        )
    axes.set_xlim(-0.5, len(profile.layers) - 0.5)
    axes.locator_params("x", integer=True)
    return _rendered(figure, axes) if axes.lines else None


def dimensions(profile: Profile) -> str | None:
    """Layers differ in width, so each is spread over the same height. A cell shows the largest of its dimensions."""
    columns = []
    for layer in profile.layers:
        added = np.array(layer.added_by_dimension)
        columns.append(np.maximum.reduceat(added, np.arange(_CELLS) * len(added) // _CELLS) * layer.relative(1))
    cells = np.array(columns).T
    if not (cells > 0).any():
        return None
    sizes = cells[(cells > 0) & np.isfinite(cells)]
    low, high = (sizes.min(), max(sizes.max(), 10 * sizes.min())) if sizes.size else (0.1, 1.0)
    figure, axes = _axes("layer, in the order of running", "dimension / width of the layer")
    colours = matplotlib.colormaps["viridis"].with_extremes(over="red", bad="#f3f5f7")
    extent = (-0.5, len(columns) - 0.5, 0, 1)
    image = axes.imshow(
        cells.clip(max=2 * high),
        colours,
        LogNorm(low, high),
        aspect="auto",
        interpolation="nearest",
        origin="lower",
        extent=extent,
    )
    figure.colorbar(image, label="added / typical value", extend="max" if np.isinf(cells).any() else "neither")
    axes.locator_params("x", integer=True)
    return _rendered(figure, axes)


def damage(location: Location) -> str | None:
    if not location.damage:
        return None
    figure, axes = _axes("quantised layer, in the order of running", "share of the damage")
    kept = location.kept.layers if location.kept else []
    for label, is_kept, colour in (("kept in float", True, "tab:orange"), ("left quantised", False, "tab:blue")):
        places = [place for place, layer in enumerate(location.damage) if (layer.name in kept) == is_kept]
        if places:
            axes.bar(places, [location.damage[place].share for place in places], color=colour, label=label)
    axes.axhline(0, color="black", linewidth=0.6)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.locator_params("x", integer=True)
    return _rendered(figure, axes)


def loss(location: Location) -> str | None:
    curve = location.kept.curve if location.kept else []
    if not curve or not 0 < curve[0].damage < np.inf:
        return None
    figure, axes = _axes("layers kept in float, the most damaging first", "damage left")
    shares = sorted((layer.share for layer in location.damage), reverse=True)[: max(10, 2 * curve[-1].kept)]
    axes.plot(1 - np.cumsum([0, *shares]), "--", color="grey", label="from the shares")
    for label, met, style in (("run: limit not met", False, "rx"), ("run: limit met", True, "go")):
        if runs := [(run.kept, run.damage / curve[0].damage) for run in curve if run.met == met]:
            axes.plot(*zip(*runs, strict=True), style, label=label, clip_on=False)
    axes.set_ylim(0, None)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.locator_params("x", integer=True)
    return _rendered(figure, axes)


def picture(pixels: Tensor) -> str:
    return _uri(chimera_png(pixels))


def change(chimera: Tensor, original: Tensor) -> str:
    """Grey where nothing changed, stretched so that the largest change is black or white."""
    difference = chimera.float() - original.float()
    return picture((128 + 127 * difference / difference.abs().max().clamp(min=1)).to(torch.uint8))
