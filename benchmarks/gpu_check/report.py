"""One Markdown file with all that a run found. It is complete after every check."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.gpu_check.running import OUT_OF_TIME, Outcome
from benchmarks.gpu_check.targets import cost_rows, target_rows

_LOG_LINES, _LINE_CHARACTERS = 500, 400
"""Of a longer log, this many lines are kept from each end."""
_ROUTINE = ": room done "
"""A frontend logs this for every request."""


@dataclass
class PartReport:
    log: Path
    outcomes: list[Outcome] = field(default_factory=list)
    took_s: float = 0.0


class Report:
    def __init__(self, path: Path, rehearsal: bool, redact: Callable[[str], str]) -> None:
        self.parts: dict[str, PartReport] = {}
        self._path, self._rehearsal, self._redact = path, rehearsal, redact

    @property
    def counts(self) -> Counter[str]:
        return Counter(each.verdict for part in self.parts.values() for each in part.outcomes)

    def summary(self) -> str:
        counts, took_s = self.counts, sum(part.took_s for part in self.parts.values())
        figures = {
            name: value
            for part in self.parts.values()
            for outcome in part.outcomes
            for name, value in outcome.figures.items()
        }
        caveat = "A rehearsal with tiny shapes on a CPU: the figures mean nothing."
        return "\n\n".join(
            (
                caveat if self._rehearsal else "Llama-3-8B's shape with random weights; one run.",
                "## Targets",
                _table(target_rows(figures)),
                "## The cost of the same bits",
                _table(cost_rows(figures)),
                f"{counts['ok']} ok, {counts['FAILED']} failed, {counts['skipped']} skipped, "
                f"in {took_s:.0f} s",
                *self._faults(),
            )
        )

    def _faults(self) -> Iterator[str]:
        outcomes = [(name, each) for name, part in self.parts.items() for each in part.outcomes]
        if failed := [f"- {n}: {each.label}" for n, each in outcomes if each.verdict == "FAILED"]:
            yield "\n".join(("Failed:\n", *failed))
        if late := [name for name, each in outcomes if each.detail == OUT_OF_TIME]:
            yield f"The time was up. To run the rest: `--only {' '.join(late)}`"

    def write(self) -> None:
        sections = ["# kvrelay gpu-check", self.summary()]
        for name, part in self.parts.items():
            lines = (self._redact(f"- {describe(name, each)}") for each in part.outcomes)
            sections += [f"## {name}, {part.took_s:.0f} s", "\n".join(lines)]
            if log := self.excerpt(name):
                sections.append(f"````\n{log}\n````")
        self._path.write_text("\n\n".join(sections) + "\n")

    def excerpt(self, name: str) -> str:
        """Of a part's log. Lines are cut only once they are redacted, so no half secret is left."""
        log = self.parts[name].log
        lines = log.read_text(errors="replace").splitlines() if log.exists() else []
        lines = [line for line in lines if _ROUTINE not in line]
        if (surplus := len(lines) - 2 * _LOG_LINES) > 0:
            lines[_LOG_LINES:-_LOG_LINES] = [f"[{surplus} lines left out]"]
        redacted = self._redact("\n".join(lines))
        return "\n".join(line[:_LINE_CHARACTERS] for line in redacted.splitlines())


def describe(part: str, outcome: Outcome) -> str:
    detail = f": {outcome.detail}" if outcome.detail else ""
    return f"{outcome.verdict:8}{part}: {outcome.label}{detail}"


def _table(rows: Iterable[tuple[str, ...]]) -> str:
    head, *body = rows
    widths = [max(map(len, column)) for column in zip(head, *body, strict=True)]
    lines = (head, ["-" * width for width in widths], *body)
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
