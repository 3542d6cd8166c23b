"""The sets of figures that a study's file can name. Each takes the finished runs of all seeds.

A run that has several seeds is a `reporting.seeds.Seeds`. Its tables, and `paired` on its
`correct`, cover the seeds. A figure that reads records themselves goes through `seed_by_seed`.
"""

from collections.abc import Callable, Iterator

from lightning_freq.paper import attacks, retraining, robustness, sweep
from lightning_freq.report.page import Figure
from lightning_freq.report.report import overview
from lightning_freq.report.sections.shortcuts import shortcut_figures
from lightning_freq.results.result import Result
from lightning_freq.results.seeds import seed_by_seed
from lightning_freq.studies import critical_band

Groups = dict[str, list[Result]]
"""The runs of each group, which are named after their items."""


def _overview(groups: Groups) -> Iterator[Figure]:
    named = [(f"{group}: {run.name}", run) for group, runs in groups.items() for run in runs]
    return overview([run.named(name) for name, run in named])


FIGURES: dict[str, Callable[[Groups], Iterator[Figure]]] = {
    "overview": _overview,
    "retraining": lambda groups: retraining.draw(
        groups["matrix"], groups["attack"], groups["budgets"]
    ),
    "sweep": lambda groups: sweep.draw(groups["sweep"], groups["controls"], groups["hybrids"]),
    "attacks": lambda groups: attacks.draw(
        groups["attack"], groups["views"], groups["adaptive"], groups["energy"], groups["rings"]
    ),
    "robustness": lambda groups: robustness.draw(
        groups["clean"], groups["attack"], groups["thorough"]
    ),
    "shortcuts": lambda groups: seed_by_seed(shortcut_figures, groups["maps"]),
    "critical-band": lambda groups: seed_by_seed(critical_band.draw, groups["masking"]),
}
