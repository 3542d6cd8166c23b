"""The sets of figures that a study's file can name. Each takes the finished runs of all seeds.

A run's tables, and `paired` on its `correct`, cover its seeds. A figure that knows nothing of
seeds goes through `seed_by_seed`.
"""

from collections.abc import Callable, Iterator

from lightning_freq.paper import attacks, retraining, robustness, sweep
from lightning_freq.report.page import Figure
from lightning_freq.report.report import overview
from lightning_freq.report.sections.base import seed_by_seed
from lightning_freq.report.sections.shortcuts import shortcut_figures
from lightning_freq.results.run import Run
from lightning_freq.studies import critical_band, remedies

Groups = dict[str, list[Run]]
"""The runs of each group, which are named after their items."""


def _overview(groups: Groups) -> Iterator[Figure]:
    named = [(f"{group}: {run.name}", run) for group, runs in groups.items() for run in runs]
    return overview([run.named(name) for name, run in named])


FIGURES: dict[str, Callable[[Groups], Iterator[Figure]]] = {
    "overview": _overview,
    "retraining": retraining.draw,
    "sweep": sweep.draw,
    "attacks": attacks.draw,
    "robustness": robustness.draw,
    "remedies": remedies.draw,
    "shortcuts": lambda groups: seed_by_seed(shortcut_figures, groups["maps"]),
    "critical-band": lambda groups: seed_by_seed(critical_band.draw, groups["masking"]),
}
COMPARE_TRAININGS = {"robustness", "remedies"}
"""These pool the variance among seeds. Their pages leave out the general comparison of runs, which
does not, so that no difference has two intervals."""
