"""Any number of runs, each set against the first on the images that the two share."""

from collections.abc import Iterator, Sequence

import pandas as pd

from lightning_freq.report import charts
from lightning_freq.report.page import Figure, Finding
from lightning_freq.report.sections import listed_families
from lightning_freq.report.tables import condition_columns, paired_cells, without_empty_columns
from lightning_freq.results.aggregate import TOP1, clean_key
from lightning_freq.results.classes import class_names
from lightning_freq.results.keys import ATTACK, describe, keys_of
from lightning_freq.results.run import Pair, Run, paired_table, stacked
from lightning_freq.results.statistics import ALPHA


def standard_first(runs: Sequence[Run]) -> list[Run]:
    """With the first run that was trained on all frequencies in front, as the reference."""
    standard = next((run for run in runs if run.info.band == "full"), runs[0])
    return [standard, *(run for run in runs if run is not standard)]


def shared_images(first: Run, second: Run) -> tuple[int, bool]:
    """How many images have the same id in both, and whether they also have the same class."""
    ours, theirs = first.labels.align(second.labels, join="inner")
    return len(ours), class_names(ours, first.info) == class_names(theirs, second.info)


def compare(runs: Sequence[Run]) -> pd.DataFrame:
    """A row for each later run on its own band, and under each condition that the first shares."""
    first = runs[0]
    listed = first.of_family(*listed_families(first))
    notes = dict(zip(keys_of(listed), listed["note"], strict=True))

    def pairs(run: Run) -> Iterator[Pair]:
        own = clean_key(first.info.band), clean_key(run.info.band)
        shared = [(key, key) for key in keys_of(run.results) if key in notes]
        for ours, theirs in dict.fromkeys([own, *shared]):
            names = {"reference": first.name, **ours._asdict()}
            names["band"] = " / ".join(dict.fromkeys([ours.band, theirs.band]))
            names |= {"on_own_bands": (ours, theirs) == own, "note": notes.get(ours, "")}
            yield names, first.correct(ours), run.correct(theirs)

    return paired_table(runs[1:], pairs)


def comparison_table(table: pd.DataFrame) -> pd.DataFrame:
    columns = {
        "second": table["run"] if table["run"].nunique() > 1 else "",
        **condition_columns(table),
        **paired_cells(table),
        "note": table["note"],
    }
    return without_empty_columns(pd.DataFrame(columns))


def comparison_figures(runs: Sequence[Run], table: pd.DataFrame) -> Iterator[Figure]:
    own = stacked(runs, lambda run: run.clean[run.clean["band"] == run.info.band][["band", *TOP1]])
    yield Figure(
        "runs",
        "Each run on its training band",
        "Top-1 on clean images, with 95% intervals. Two intervals can overlap where a paired test "
        "still tells the runs apart.",
        own,
        charts.ranking(own, "run"),
    )
    if len(table):
        second = f', and the second is "{runs[1].name}"' if len(runs) == 2 else ""
        yield Figure(
            "comparison",
            f"Each run against {runs[0].name}",
            f'The first run is "{runs[0].name}"{second}. Differences are in points, paired on the '
            "images that both runs saw. Two bands in a row mean that each model sees its own. p is "
            "from McNemar's test, or covers seeds too where there are several. Holm's p allows "
            "for the number of rows: trust a difference where it is under 0.05.",
            comparison_table(table),
            numbers=table,
        )


def comparison_findings(table: pd.DataFrame, *, one_seed: bool) -> Iterator[Finding]:
    """The largest differences in a table of `compare`, on clean images and under attack."""
    if not len(table):
        return
    luck = " With one seed, a gap may be the luck of one training." if one_seed else ""
    attacked = table[(table["family"] == ATTACK) & (table["note"] == "")]
    topics = {"On clean images": table[table["on_own_bands"]], "Under attack": attacked}
    for topic, rows in topics.items():
        differ = rows[rows["p_holm"] < ALPHA]
        if len(differ):
            sides = {"above": differ[differ["change"] > 0], "below": differ[differ["change"] < 0]}
            gaps = [_largest_gap(side, word) for word, side in sides.items() if len(side)]
            yield Finding(f"{topic}, {'; '.join(gaps)}.{luck}", "comparison", topic)
            luck = ""
        elif len(rows):
            reference = rows["reference"].iloc[0]
            text = f"{topic}, no run can be told from {reference}. That does not make them equal."
            yield Finding(text, "comparison", topic)


def _largest_gap(rows: pd.DataFrame, word: str) -> str:
    place = int(rows["change"].abs().argmax())
    far, count = rows.iloc[place], rows["run"].nunique()
    if count > 1:
        text = f"{count} runs are {word} {far['reference']}, and {far['run']} most"
    else:
        text = f"{far['run']} is {word} {far['reference']}"
    if far["family"] == ATTACK:
        text += f" ({describe(rows, 'attack', 'attack_band', 'eps', without=['run'])[place]})"
    return f"{text}, at {far['second_top1']:.1%} against {far['first_top1']:.1%}"
