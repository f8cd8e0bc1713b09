"""The results as text: one table for each workload and shape."""

from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvrelay.bench.captions import captions_of, figure_text, number
from kvrelay.bench.results import Results, Series, Trial

_MOST_CAUSES = 5
_SUMMARY = {
    "TTFT ms\np50/p99": ("ttft_p50_ms", "ttft_p99_ms"),
    "gap ms\np50/p99/max": ("gap_p50_ms", "gap_p99_ms", "gap_max_ms"),
    "output\ntok/s": ("output_tok_s",),
}


def print_tables(results: Results) -> None:
    console = Console(highlight=False, markup=False, emoji=False)
    console.width = max(console.width, 80) if console.is_terminal else 200
    for (workload, shape), by_label in results.comparisons().items():
        console.print(Text.assemble((workload, "bold"), f": {shape}"))
        console.print(_table(workload, by_label, roomy=console.width >= 100))
        for label, series in by_label.items():
            for remark in _remarks(series):
                console.print(f"{label}: {remark}", soft_wrap=True)
        console.print()


def _table(workload: str, by_label: dict[str, Series], *, roomy: bool) -> Table:
    medians = {label: series.medians() for label, series in by_label.items()}
    captions = captions_of(workload)
    summary = {
        header: names
        for header, names in _SUMMARY.items()
        if any(names[0] in figures for figures in medians.values())
    }
    padding = (0, int(roomy), 0, 0)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=padding)
    table.add_column("server", overflow="fold")
    for caption in captions.values():
        header = "\n".join([*caption.title.split(), caption.unit])
        table.add_column(header, justify="right", style="bold", no_wrap=True)
    for header in (*summary, "runs", "failed"):
        table.add_column(header, justify="right", no_wrap=True)
    for label, series in by_label.items():
        figures = medians[label]
        table.add_row(
            label,
            *(figure_text(series, name, figures.get(name)) for name in captions),
            *("/".join(number(figures.get(name)) for name in names) for names in summary.values()),
            str(sum(not run.interrupted for run in series.runs)),
            f"{series.errors.total()}/{sum(run.requests for run in series.runs)}",
        )
    return table


def _remarks(series: Series) -> Iterator[str]:
    causes = series.errors.most_common()
    for cause, count in causes[:_MOST_CAUSES]:
        yield f"{count} failed: {cause}"
    if others := causes[_MOST_CAUSES:]:
        yield f"{sum(count for _, count in others)} failed for other causes, which the JSON lists"
    for run in series.runs:
        if run.trials:
            yield "tried " + ", ".join(map(_trial_text, run.trials))
        if any(turn.cached_tokens is not None for turn in run.turns):
            counts = (f"{turn.cached_tokens or 0}/{turn.prompt_tokens}" for turn in run.turns)
            yield "cached tokens of each turn's prompt: " + ", ".join(counts)
        yield from run.notes
        if run.interrupted and not run.errors:
            yield f"a run was interrupted after {run.requests} requests"


def _trial_text(trial: Trial) -> str:
    misses = ", ".join(f"{count} {kind}" for kind, count in trial.misses.items())
    verdict = "passed" if trial.passed else "failed"
    return f"{trial.rate_req_s:.3g}/s {verdict}" + (
        f" ({misses} of {trial.sent})" if misses else ""
    )
