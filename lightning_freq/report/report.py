"""The page of one run, and of any number of runs side by side."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from lightning_freq.report import one_run, shifts
from lightning_freq.report.comparison import (
    comparison_figures,
    comparison_findings,
    on_the_same_data,
    paired_conditions,
    pixel_findings,
    standard_first,
)
from lightning_freq.report.findings import (
    accuracy_finding,
    beats_guessing,
    lead_over_guessing,
    run_warnings,
    what_intervals_cover,
)
from lightning_freq.report.page import Figure, Finding, Page
from lightning_freq.report.sections import sections_for
from lightning_freq.report.sections.attacks import upper_bound
from lightning_freq.results.folders import runs_below, with_seeds_pooled
from lightning_freq.results.run import Run
from lightning_freq.store.run_folder import RunFolder

_RUNS_WITH_FINDINGS = 2


def run_page(path: Path) -> Page:
    run = Run.open(path)
    if run is None:
        notice = "This run has no records yet. They come at the end of its first epoch."
        return Page(path.resolve().name, {}, [notice], list(one_run.training_loss(RunFolder(path))))
    return result_page(run)


def result_page(run: Run) -> Page:
    info = run.info
    facts = {"Model": info.model, "Data": info.data, "Training band": info.band}
    facts["Image size"] = "{}×{}".format(*info.size)
    if launches := run.folder and run.folder.read_manifest().get("launches"):
        last = launches[-1]
        count = last["nodes"] * last["devices"]
        facts["Hardware"] = f"{count} × {last['hardware']}, {last['precision']}"
        facts["Versions"] = ", ".join(f"{name} {v}" for name, v in last["versions"].items())
        facts["Commit"] = last["commit"]
    facts["Intervals"] = what_intervals_cover([run])
    shown = [
        *overview([run]),
        *one_run.epoch_curves(run),
        *(one_run.training_loss(run.folder) if run.folder else ()),
        *one_run.examples([run]),
        one_run.class_table(run),
    ]
    return Page(run.name, facts, run_warnings([run]), shown, run_findings(run))


def run_findings(run: Run) -> list[Finding]:
    return [*_findings(run), *upper_bound([run])]


def _findings(run: Run) -> Iterator[Finding]:
    if (lead := lead_over_guessing(run)) is None:
        return
    yield accuracy_finding(run, lead)
    if beats_guessing(lead):
        for section in sections_for([run]):
            yield from section.findings(run)


def folder_page(path: Path) -> Page:
    """The runs in a folder and in the folders below it, side by side."""
    runs = standard_first(with_seeds_pooled(runs_below(path, Run)))
    # A folder may hold runs on other data, whose images only happen to have the same ids.
    alike, reasons = on_the_same_data(runs)
    compared, found = side_by_side(alike) if len(alike) > 1 or not reasons else ([], [])
    return page_of_runs(path.resolve().name, runs, compared, found, left_out(reasons))


def left_out(reasons: Sequence[str]) -> list[str]:
    return [f"{reason} It is left out of the comparison." for reason in reasons]


def page_of_runs(
    title: str,
    runs: Sequence[Run],
    compared: Sequence[Figure],
    found: Sequence[Finding],
    warnings: Sequence[str],
) -> Page:
    facts = {
        "Runs": str(sum(len(run.seeds) for run in runs)),
        "Data": ", ".join(dict.fromkeys(run.info.data for run in runs)),
        "Intervals": what_intervals_cover(runs),
    }
    return Page(
        title,
        facts,
        [*warnings, *run_warnings(runs)],
        [*compared, *overview(runs)],
        [*found, *upper_bound(runs)],
    )


def side_by_side(runs: Sequence[Run]) -> tuple[list[Figure], list[Finding]]:
    """Each run against the first, and then what a few standard models show on their own."""
    if len(runs) == 1:
        return [], list(_findings(runs[0]))
    table = paired_conditions(runs)
    figures, found = list(comparison_figures(runs, table)), []
    if len(table):
        one_seed = any(len(run.seeds) == 1 for run in runs)
        overall = list(comparison_findings(table, one_seed=one_seed))
        class_figures, of_classes = shifts.class_shift(runs)
        figures = [*shifts.band_differences(runs, table), *figures, *class_figures]
        found = [*overall[:1], *shifts.band_shift(runs, table), *shifts.corruption_shift(runs)]
        found += [*of_classes, *overall[1:]]
    found += pixel_findings(runs)
    for section in sections_for(runs):
        figures += section.comparison_figures(runs)
        found += section.comparison_findings(runs)
    standard = [run for run in runs if run.info.band == "full"]
    for run in standard if len(standard) <= _RUNS_WITH_FINDINGS else standard[:1]:
        for one in _findings(run):
            text = f'Run "{run.name}": {one.text[0].lower()}{one.text[1:]}'
            if one.topic in ("needs", "attack"):
                found.append(replace(one, text=text, topic=f"{run.name} {one.topic}"))
    return figures, found


def overview(runs: Sequence[Run]) -> Iterator[Figure]:
    """Every section's tables and figures."""
    for section in sections_for(runs):
        yield from section.tables(runs)
        yield from section.figures(runs)


def table_figures(runs: Sequence[Run]) -> Iterator[Figure]:
    for section in sections_for(runs):
        yield from section.tables(runs)
