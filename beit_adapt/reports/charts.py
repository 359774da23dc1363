"""Line charts and histograms, as SVG."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from beit_adapt.pictures import colour_of
from beit_adapt.reports.page import Picture

MAX_POINTS = 250
STYLE: Any = {"svg.fonttype": "none", "font.size": 8, "axes.spines.top": False, "axes.spines.right": False}
Points = Sequence[Sequence[float]]


def _axes(**options: Any) -> Axes:
    axes = Figure((3.8, 2.5)).add_axes((0.16, 0.17, 0.8, 0.77), **options)
    axes.locator_params(axis="x", nbins=5)
    axes.grid(alpha=0.25)
    return axes


def _picture(caption: str, axes: Axes, names: Sequence[str]) -> Picture:
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(drawn := io.BytesIO(), format="svg", metadata={"Date": None})
    legend = [(name, colour_of(index)) for index, name in enumerate(names) if name]
    return Picture(caption, drawn.getvalue(), "image/svg+xml", legend)


def summed_up(points: Points) -> np.ndarray:
    """Rows of x and of the finite values' mean, least and greatest, so that the page does not grow with the run."""
    columns = []
    for part in np.array_split(np.array(points), min(MAX_POINTS, len(points))):
        finite = part[np.isfinite(part[:, 1]), 1]
        columns.append(
            [part[:, 0].mean(), *((finite.mean(), finite.min(), finite.max()) if len(finite) else [np.nan] * 3)]
        )
    return np.transpose(columns)


@rc_context(STYLE)
def line_chart(caption: str, lines: Mapping[str, Points], **options: Any) -> Picture:
    """`options` go to the axes."""
    axes = _axes(**options)
    for index, points in enumerate(lines.values()):
        if points:
            x, y, low, high = summed_up(points)
            if len(points) > MAX_POINTS:
                axes.fill_between(x, low, high, color=colour_of(index), alpha=0.25, linewidth=0)
            axes.plot(x, y, color=colour_of(index), linewidth=1.3, marker="." if np.isfinite(y).sum() < 20 else "")
            axes.update_datalim(np.c_[x, x], updatey=False)  # or a gap at the end would not show
    return _picture(caption, axes, [name if points else "" for name, points in lines.items()])


@rc_context(STYLE)
def histogram(caption: str, edges: Sequence[float], counts: Mapping[str, Sequence[int]], **options: Any) -> Picture:
    """Each group's shares, so that a small group shows beside a large one."""
    axes = _axes(**options)
    for index, group in enumerate(counts.values()):
        axes.stairs(100 * np.array(group) / sum(group), edges, color=colour_of(index), fill=True, alpha=0.6)
    return _picture(caption, axes, list(counts))
