"""Any number of runs, each set against the first on the images that the two share.

A *shift* is where a run differs most from the first: in a band, a corruption or a class. The
largest of many differences is too large by luck. So a shift's test and interval are corrected for
all the comparisons that could have been named, and equal models get a sentence that claims a
difference at most one time in twenty.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from lightning_freq.errors import quoted
from lightning_freq.report import charts
from lightning_freq.report.page import Figure, Finding
from lightning_freq.report.sections import listed_families
from lightning_freq.report.sections.corruptions import corruption_gains
from lightning_freq.report.tables import condition_columns, paired_cells, without_empty_columns
from lightning_freq.results.aggregate import TOP1, class_names, clean_key
from lightning_freq.results.corruptions import image_accuracy
from lightning_freq.results.keys import ATTACK, CLEAN, THREAT, WORST_CASE, Key, describe, keys_of
from lightning_freq.results.run import AnyRun, Pair, Run, paired_table, stacked
from lightning_freq.results.statistics import ALPHA, paired
from lightning_freq.store.identity import TRAINED_ON, read_images

SHARE_OF_ALPHA = ALPHA / 3
"""The chance of a false finding is split among conditions, corruptions and classes."""

_CLASSES_TESTED = 10


def standard_first(runs: Sequence[AnyRun]) -> list[AnyRun]:
    """With the first run that was trained on all frequencies in front, as the reference."""
    standard = next((run for run in runs if run.info.band == "full"), runs[0])
    return [standard, *(run for run in runs if run is not standard)]


def on_the_same_data(runs: Sequence[AnyRun]) -> tuple[list[AnyRun], list[str]]:
    """The runs that can be paired with the first, and for each of the others why it cannot."""
    first, kept, reasons = runs[0], [runs[0]], []
    for run in runs[1:]:
        ours, theirs = first.labels.align(run.labels, join="inner")
        if first.info.classes and run.info.classes:
            classes = class_names(ours, first.info), class_names(theirs, run.info)
        else:
            classes = list(map(str, ours)), list(map(str, theirs))
        differing = (row for row in zip(ours.index, *classes, strict=True) if row[1] != row[2])
        if not len(ours):
            reasons.append(f"{run.name} shares no image with {first.name}.")
        elif example := next(differing, None):
            image, own, other = example
            reasons.append(
                f'{run.name} is not on the same data as {first.name}: it calls image "{image}" '
                f'class "{other}" and not "{own}".'
            )
        else:
            kept.append(run)
    return kept, reasons


def pixel_differences(first: Run, second: Run) -> list[str]:
    """Why an image of one id was not the same pixels in both runs, as far as they record it."""
    differences = first.info.pixel_differences(second.info)
    ours, theirs = _checksums(first).align(_checksums(second), join="inner")
    if (ours != theirs).any():
        differences.append("files of the same name have other content")
    return differences


def _checksums(run: Run) -> pd.Series:
    images = read_images(run.folder.images) if run.folder else None
    if images is None:
        return pd.Series([], dtype="Int64")
    return images[images["role"] != TRAINED_ON].set_index("image")["checksum"].dropna()


def _is_framed_alike(first: Run, second: Run) -> bool:
    """A radius counts cycles per cropped image, so another crop or size makes it another band."""
    resizings = [run.info.pixels.get("resizing") for run in (first, second)]
    # After the interpolation comes the crop, as in "bilinear, crop 0.875". Old runs may have none.
    crops = {text.partition(", ")[2] or "crop 1" for text in resizings if text}
    return first.info.size == second.info.size and len(crops) < 2


def _holds_in_any_frame(key: Key) -> bool:
    is_unfiltered = key.band == "full" and key.attack_band in ("", "full")
    return is_unfiltered and key.norm != "l2"


def _joined_by(key: Key, run: Run) -> set[Key]:
    """The measured attacks behind a worst case. Over fewer of them, a model would look better."""
    if key.attack != WORST_CASE:
        return set()
    rows = run.of_family(ATTACK).dropna(subset="top1")
    is_alike = (rows[THREAT] == [getattr(key, name) for name in THREAT]).all(axis=1)
    return set(keys_of(rows[is_alike & rows["attack"].isin(run.info.bounded)]))


def paired_conditions(runs: Sequence[Run]) -> pd.DataFrame:
    """A row for each later run on its own band, and under each condition that the first shares.

    Runs are paired by image, so each model is judged together with its own preprocessing.
    """
    first = runs[0]
    listed = first.of_family(*listed_families(first))
    notes = dict(zip(keys_of(listed), listed["note"], strict=True))

    def pairs(run: Run) -> Iterator[Pair]:
        own = clean_key(first.info.band), clean_key(run.info.band)
        shared = [key for key in keys_of(run.results) if key in notes]
        shared = [key for key in shared if _joined_by(key, first) == _joined_by(key, run)]
        if not _is_framed_alike(first, run):
            shared = [key for key in shared if _holds_in_any_frame(key)]
        same_pixels = not pixel_differences(first, run)
        for ours, theirs in dict.fromkeys([own, *zip(shared, shared, strict=True)]):
            names: dict[str, object] = {"reference": first.name, **ours._asdict()}
            names["band"] = " / ".join(dict.fromkeys([ours.band, theirs.band]))
            names |= {"on_own_bands": (ours, theirs) == own, "same_pixels": same_pixels}
            yield names | {"note": notes.get(ours, "")}, first.correct(ours), run.correct(theirs)

    return paired_table(runs[1:], pairs)


def pixel_findings(runs: Sequence[Run]) -> Iterator[Finding]:
    """What a comparison means for the runs that did not see the first one's pixels."""
    first, alike = runs[0], defaultdict(list)
    for run in runs[1:]:
        if differences := pixel_differences(first, run):
            alike["; ".join(differences), _is_framed_alike(first, run)].append(run.name)
    for (causes, is_framed_alike), names in alike.items():
        text = (
            f'"{first.name}" and {quoted(names, 3)} did not see the same pixels ({causes}). '
            "They are paired by image, so a gap may come from that as well as from the models."
        )
        if not is_framed_alike:
            text += (
                " A band or an L2 budget means something else at another crop or size, so such "
                "conditions are not paired. To pair them, evaluate with one data.size and "
                "data.crop_pct."
            )
        yield Finding(text, "comparison", f"pixels {causes}")


def comparison_table(table: pd.DataFrame) -> pd.DataFrame:
    columns = {
        "second": table["run"] if table["run"].nunique() > 1 else "",
        **condition_columns(table),
        **paired_cells(table),
        "pixels": ["" if same else "differ" for same in table["same_pixels"]],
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
    """The largest differences among `paired_conditions`, on clean images and under attack."""
    if not len(table):
        return
    luck = " With one seed, a gap may be the luck of one training." if one_seed else ""
    attacked = table[(table["family"] == ATTACK) & (table["note"] == "")]
    topics = {"On clean images": table[table["on_own_bands"]], "Under attack": attacked}
    for topic, rows in topics.items():
        differ = rows[rows["p_holm"] < SHARE_OF_ALPHA]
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


def band_differences(runs: Sequence[Run], conditions: pd.DataFrame) -> Iterator[Figure]:
    """`conditions` is the table of `paired_conditions`."""
    rows = conditions[conditions["family"] == CLEAN]
    if rows["band"].nunique() < 2 or len(runs) - 1 > charts.MAX_COLOURS:
        return
    table = rows[["run", "band", "images", "change", "change_low", "change_high"]]
    others = f'"{runs[1].name}"' if len(runs) == 2 else "each run"
    yield Figure(
        "band-differences",
        "Difference by band",
        f'Top-1 of {others} minus that of "{runs[0].name}", in points, on the same images. Bars '
        "are 95% intervals, each for its own band, so one that just clears zero may be chance.",
        table,
        charts.dots(table, "band", "change", colour="run" if len(runs) > 2 else None),
    )


def band_shift(runs: Sequence[Run], conditions: pd.DataFrame) -> Iterator[Finding]:
    rows = conditions[(conditions["family"] == CLEAN) & ~conditions["on_own_bands"]]
    if not len(rows):
        return
    rows = rows.assign(place="through " + rows["band"])
    found = _largest(runs, rows, len(conditions), lambda run, row: run.correct(clean_key(row.band)))
    text = f"The runs differ most {found}"
    if not found:
        text = f"No band tells a run from {runs[0].name}. That does not make them equal."
    yield Finding(text, "comparison", "band shift")


def corruption_shift(runs: Sequence[Run]) -> Iterator[Finding]:
    if not len(rows := corruption_gains(runs)):
        return
    rows = rows.assign(place="under " + rows["corruption"])
    if found := _largest(
        runs, rows, len(rows), lambda run, row: image_accuracy(run, row.corruption)
    ):
        text = f"Among corruptions they differ most {found}"
        yield Finding(text, "corruptions-gain", "corruption shift")


def class_shift(runs: Sequence[Run]) -> tuple[list[Figure], list[Finding]]:
    """Each model on its own band. There is a table only where there is a finding."""
    first, labels = runs[0], runs[0].labels
    tests = labels.nunique() * (len(runs) - 1)

    def of_class(run: Run, label: int) -> pd.DataFrame:
        right = run.correct(clean_key(run.info.band))
        return right[labels.reindex(right.index) == label]

    def pairs(run: Run) -> Iterator[Pair]:
        for label in _likeliest_classes(first, run):
            yield {"label": label}, of_class(first, label), of_class(run, label)

    if not len(rows := paired_table(runs[1:], pairs)):
        return [], []
    rows.insert(2, "class", class_names(rows["label"], first.info))
    rows["p_holm"] = np.minimum(1, tests * rows["p_value"])
    placed = rows.assign(place='on "' + rows["class"] + '"')
    if not (found := _largest(runs, placed, tests, lambda run, row: of_class(run, row.label))):
        return [], []
    cells = {"run": rows["run"], "class": rows["class"], **paired_cells(rows)}
    figure = Figure(
        "class-differences",
        "The classes that differ most",
        f'Top-1 of each class on clean images. The first run is "{first.name}". Each interval is '
        f"for its own row, and the last column allows for all {tests:,} comparisons.",
        pd.DataFrame(cells).rename(columns={"run": "second", "Holm p": "Bonferroni p"}),
        numbers=rows.rename(columns={"p_holm": "p_bonferroni"}),
    )
    return [figure], [
        Finding(f"Among classes they differ most {found}", figure.name, "class shift")
    ]


def _likeliest_classes(first: Run, second: Run) -> list[int]:
    """By McNemar's statistic, which spares a thousand exact tests."""
    before, after = (run.correct(clean_key(run.info.band)).mean(axis=1) for run in (first, second))
    change = (after - before).dropna()
    labels = first.labels.reindex(change.index)
    scores = change.groupby(labels).sum() ** 2 / (change**2).groupby(labels).sum()
    return scores.dropna().nlargest(_CLASSES_TESTED).index.tolist()


def _largest(
    runs: Sequence[Run],
    rows: pd.DataFrame,
    tests: int,
    outcomes: Callable[[Run, Any], pd.DataFrame],
) -> str:
    """The largest gain and the largest loss beyond chance, as the end of a sentence, or nothing.

    `rows` is from `paired_table`, with a `place` that names each. Bonferroni's method makes the
    intervals hold for all the `tests` at once, and so also for the one that is picked.
    """
    alpha, by_name = SHARE_OF_ALPHA / tests, {run.name: run for run in runs[1:]}
    clear = rows[rows["p_value"] < alpha].sort_values("change", key=abs, ascending=False)
    parts = []
    for row in clear.groupby(np.sign(clear["change"])).head(1).itertuples():
        run = by_name[str(row.run)]
        pair = paired(outcomes(runs[0], row), outcomes(run, row), 1 - alpha)
        if pair and pair.change.low * pair.change.high > 0:
            low, size, high = sorted(abs(100 * end) for end in pair.change)
            parts.append(
                f"{row.place}, where {run.name} is {size:.1f} [{low:.1f}, {high:.1f}] points "
                f"{'above' if pair.change.value > 0 else 'below'} {runs[0].name}"
            )
    choice = f" The brackets allow for the choice among {tests:,} comparisons." if tests > 1 else ""
    return f"{', and '.join(parts)}.{choice}" if parts else ""
