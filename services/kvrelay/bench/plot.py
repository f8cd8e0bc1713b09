"""The results as a picture: a panel for each figure, with a bar for each server."""

import math
import textwrap
from pathlib import Path

from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kvrelay.bench.captions import CAPTIONS, captions_of, figure_text
from kvrelay.bench.results import Results, Series

_PANEL_INCHES = 3.5
_STYLE = {
    "font.size": 9,
    "text.parse_math": False,
    "figure.constrained_layout.h_pad": 0.12,
    "figure.constrained_layout.w_pad": 0.1,
}
_MUTED = "#666666"


def draw(results: Results, path: Path) -> None:
    panels = [
        (workload, shape, name, by_label)
        for (workload, shape), by_label in results.comparisons().items()
        for name in captions_of(workload)
        if any(series.values(name) for series in by_label.values())
    ]
    labels = [server.label for server in results.servers if server.runs]
    rows = max(1, math.ceil(len(panels) / 4))
    columns = max(1, math.ceil(len(panels) / rows))
    width = columns * _PANEL_INCHES + 0.07 * max(map(len, labels), default=0) + 0.4
    with rc_context(_STYLE):  # type: ignore[arg-type, unused-ignore]
        size = (width, rows * (1.45 + 0.25 * len(labels)) + 0.3)
        figure = Figure(figsize=size, layout="constrained")
        grid = list(figure.subplots(rows, columns, sharey=True, squeeze=False).flat)
        for axes, (workload, shape, name, by_label) in zip(grid, panels, strict=False):
            _frame(axes, workload, shape, name, labels)
            _bars(axes, name, [by_label.get(label) for label in labels])
        for axes in grid[len(panels) :]:
            axes.set_axis_off()
        key = "Bars are medians, and lines span the repeats." if panels else "Nothing was measured."
        figure.supxlabel(key, color=_MUTED, fontsize=8)
        figure.savefig(path, dpi=130)


def _frame(axes: Axes, workload: str, shape: str, name: str, labels: list[str]) -> None:
    caption = CAPTIONS[name]
    title = workload if caption.title == workload else f"{workload}: {caption.title}"
    lines = textwrap.wrap(shape, 48)
    axes.set_title(title, loc="left", fontweight="bold", pad=8 + 9 * max(2, len(lines)))
    axes.annotate(
        "\n".join(lines),
        (0, 1),
        xycoords="axes fraction",
        xytext=(0, 3 + 9 * max(2, len(lines))),
        textcoords="offset points",
        va="top",
        color=_MUTED,
        fontsize=7.5,
    )
    axes.set_xlabel(f"{caption.unit} ({caption.better} is better)", color=_MUTED)
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.tick_params(axis="x", colors=_MUTED, labelsize=8)
    axes.locator_params(axis="x", nbins=5)
    axes.spines[["top", "right"]].set_visible(False)


def _bars(axes: Axes, name: str, column: list[Series | None]) -> None:
    scale, longest = CAPTIONS[name].scale, 0.0
    for place, series in enumerate(column):
        value = series.medians().get(name) if series else None
        failed = series.errors.total() if series else 0
        end, words = 0.0, []
        if series and value is not None:
            values = [each * scale for each in series.values(name)]
            color = colormaps["tab10"](place % 10)
            axes.barh(place, value * scale, 0.7, color=color, hatch="///" if failed else None)
            axes.hlines(place, min(values), max(values), color="black", linewidth=1)
            end, words = max(values), [figure_text(series, name, value)]
        if failed:
            words.append(f"{failed} failed")
        axes.annotate(
            ", ".join(words) or ("not reported" if series else "not measured"),
            (end, place),
            xytext=(3, 0),
            textcoords="offset points",
            va="center",
            color="black" if words else "#999999",
            fontsize=8,
        )
        longest = max(longest, end)
    axes.set_xlim(0, 1.25 * longest or 1)
