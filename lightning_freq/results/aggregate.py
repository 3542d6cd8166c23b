"""The tables that a run's records give: by condition, by budget, by stage and by epoch."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from lightning_freq.results.keys import (
    ATTACK,
    ATTACKED,
    CLEAN,
    KEY,
    THREAT,
    UNCHANGED,
    WORST_CASE,
    Key,
)
from lightning_freq.results.statistics import Correct, exact_interval, paired, proportion
from lightning_freq.spectral import Band
from lightning_freq.store.records import AnyRecords, RecordInfo


@dataclass(frozen=True)
class LastEpoch:
    """Some columns of the last epoch's records. It is as large as the run, so nothing keeps it."""

    images: pd.Index
    numbers: pd.DataFrame
    """A row for each record. Its `image` is a position in `images`."""
    rows: dict[Key, np.ndarray]
    """In the order of the tables, and with the worst cases."""

    @classmethod
    def read(cls, records: AnyRecords, columns: Sequence[str]) -> "LastEpoch":
        last = records.epochs[-1:]
        rows = _rows_by_condition(records.select(KEY, epoch=last))
        ids = records.select(["image"], epoch=last)["image"]
        images = pc.unique(ids)
        wanted = ["rank", *columns]
        stored = [name for name in wanted if name in records.columns]
        numbers = records.select(stored, epoch=last).to_pandas().reindex(columns=wanted)
        numbers["image"] = pc.index_in(ids, images).to_numpy()
        numbers["correct"] = numbers["rank"] == 1
        rows |= _worst_cases(rows, numbers, records.info.bounded)
        in_order = {key: rows[key] for key in sorted(rows, key=Key.order)}
        return cls(pd.Index(images.to_pandas(), name="image"), numbers, in_order)

    def groups(self) -> Iterator[tuple[Key, pd.DataFrame]]:
        for key, rows in self.rows.items():
            yield key, self.numbers.take(rows)


class Outcomes:
    """Right, wrong or not shown, for each image and condition, in two bits each."""

    def __init__(self, epoch: LastEpoch) -> None:
        self._images = epoch.images
        labels = epoch.numbers[["image", "label"]].drop_duplicates("image")["label"]
        self.labels = pd.Series(labels.to_numpy(), epoch.images, name="label")
        image, correct = (epoch.numbers[name].to_numpy() for name in ("image", "correct"))
        self._correct = {}
        for key, rows in epoch.rows.items():
            right, unseen = np.zeros(len(epoch.images), bool), np.ones(len(epoch.images), bool)
            right[image[rows]], unseen[image[rows]] = correct[rows], False
            self._correct[key] = pa.array(right, mask=unseen)

    def correct(self, key: Key | None) -> pd.Series:
        """Indexed by image, and empty for a condition that was not measured."""
        if key not in self._correct:
            return pd.Series([], self._images[:0], bool, name="correct")
        stored = self._correct[key]
        seen = stored.is_valid().to_numpy(zero_copy_only=False)
        right = stored.drop_null().to_numpy(zero_copy_only=False)
        return pd.Series(right, self._images if seen.all() else self._images[seen], name="correct")


def _rows_by_condition(table: pa.Table) -> dict[Key, np.ndarray]:
    numbered = table.append_column("row", pa.array(np.arange(len(table))))
    groups = numbered.group_by(KEY, use_threads=False).aggregate([("row", "list")])
    return {
        Key(**key): rows.values.to_numpy()
        for key, rows in zip(groups.select(KEY).to_pylist(), groups["row_list"], strict=True)
    }


def _worst_cases(
    rows: dict[Key, np.ndarray], numbers: pd.DataFrame, bounded: Sequence[str]
) -> dict[Key, np.ndarray]:
    """Each image's worst record, where several attacks that respect ε were allowed the same."""
    rivals = defaultdict(list)
    for key in rows:
        if key.family == ATTACK and key.attack in bounded:
            rivals[tuple(getattr(key, name) for name in THREAT)].append(key)
    found = {}
    for keys in rivals.values():
        if len(keys) < 2:
            continue
        tried = numbers[["image", "rank"]].take(np.concatenate([rows[key] for key in keys]))
        # An image that one attack never saw would count as having survived it.
        tried = tried[tried.groupby("image")["rank"].transform("size") == len(keys)]
        if len(tried):
            steps = max(key.steps for key in keys)
            worst = keys[0]._replace(attack=WORST_CASE, steps=steps, variant="")
            found[worst] = tried.groupby("image")["rank"].idxmax().to_numpy()
    return found


TOP1 = ["images", "top1", "top1_low", "top1_high"]
# Programs read the files by position too, so columns that came later stand last.
FIRST_KEYS, LATER_KEYS = KEY[:6], KEY[6:]
_COLUMNS = [
    *("epoch", *FIRST_KEYS, "images", "correct"),
    *("top1", "top1_low", "top1_high", "top5", "top5_low", "top5_high"),
    *("reference_top1", "change", "change_low", "change_high", "p_value"),
    *("linf", "l2", "leak", "max_leak", "out_of_range", "bins_kept", "skipped", "note"),
    *(*LATER_KEYS, "energy_kept", "passes"),
]
_MEASURED = ["label", "fooled_step", "linf", "l2", "leak", "out_of_range", "energy_kept", "passes"]


def summarise(records: AnyRecords) -> pd.DataFrame:
    """A row for each condition of the last epoch, in a fixed order."""
    return aggregate(records)[0]


def aggregate(records: AnyRecords) -> tuple[pd.DataFrame, Outcomes]:
    """The results, and all that a paired comparison needs, from one reading of the records."""
    epoch = LastEpoch.read(records, _MEASURED)
    outcomes, last, rows = Outcomes(epoch), max(records.epochs, default=0), []
    for key, group in epoch.groups():
        row = {"epoch": last, **key._asdict()} | _accuracy(group) | _audit(group)
        reference = outcomes.correct(reference_of(key, records.info.band))
        change = change_columns(reference, outcomes.correct(key))
        rows.append(row | _context(key, records.info) | change)
    return pd.DataFrame(rows, columns=_COLUMNS).astype({"out_of_range": "Int64"}), outcomes


def clean_key(band: str) -> Key:
    return Key(band, "none", "", "filter_first", 0.0, 0, "", "", CLEAN)


def reference_of(key: Key, training_band: str) -> Key | None:
    """A perturbed condition is set against its clean band, and that against the training band."""
    if key.family != CLEAN:
        return clean_key(key.band)
    return None if key.band == training_band else clean_key(training_band)


def change_columns(reference: Correct, correct: Correct) -> dict[str, float]:
    if (pair := paired(reference, correct)) is None:
        return {}
    return {"reference_top1": pair.first, "p_value": pair.p_value} | pair.change.columns("change")


def paired_columns(first: Correct, second: Correct) -> dict[str, float]:
    if (pair := paired(first, second)) is None:
        return {}
    accuracies = {"images": pair.images, "first_top1": pair.first, "second_top1": pair.second}
    return accuracies | pair.change.columns("change") | {"p_value": pair.p_value}


def accuracy_by(frame: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Images, top-1 and its interval for each group of records."""
    groups = frame.groupby(keys, observed=True)["correct"]
    return with_top1(groups.agg(images="size", correct="sum").reset_index())


def with_top1(counts: pd.DataFrame) -> pd.DataFrame:
    low, high = exact_interval(counts["correct"].to_numpy(), counts["images"].to_numpy())
    return counts.assign(top1=counts["correct"] / counts["images"], top1_low=low, top1_high=high)


def budget_curve(records: AnyRecords) -> pd.DataFrame:
    """Robust accuracy against ε: T points from the fooling step, or else one for each attack."""
    rows = [
        key._asdict() | {"budget": budget, "images": len(right)} | proportion(right).columns("top1")
        for (key, budget), right in survivors(records).items()
    ]
    return pd.DataFrame(rows, columns=[*FIRST_KEYS, "budget", *TOP1, *LATER_KEYS])


def survivors(records: AnyRecords) -> dict[tuple[Key, float], pd.Series]:
    """Whether each image is still right, for each attack and each budget that it measures."""
    table = records.select(
        [*KEY, "image", "fooled_step"], epoch=records.epochs[-1:], family=ATTACKED
    )
    frame = table.filter(pc.is_valid(table["fooled_step"])).to_pandas().set_index("image")
    found = {}
    for values, fooled in frame.groupby(KEY)["fooled_step"]:
        key = Key(*values)
        found[key, 0.0] = fooled != 0
        for step in range(1, key.steps) if key.attack in records.info.curves else ():
            found[key, key.eps * step / key.steps] = (fooled < 0) | (fooled > step)
        found[key, key.eps] = fooled < 0
    return found


def by_stage(records: AnyRecords) -> pd.DataFrame:
    """For each cascade, a row for each stage that fooled an image, and one for the survivors."""
    columns = [*KEY, "stage", "images", "top1_after", "mean_passes", "share_of_passes"]
    if "stage" not in records.columns:
        return pd.DataFrame(columns=columns)
    table = records.select([*KEY, "stage", "fooled_step", "passes"], epoch=records.epochs[-1:])
    frame = table.filter(pc.is_valid(table["stage"])).to_pandas()
    rows = []
    for key, group in frame.groupby(KEY, sort=False):
        group = group.sort_values("fooled_step", key=lambda step: step.where(step >= 0))
        left, cost = len(group), max(1, group["passes"].sum())
        for stage, passes in group.groupby("stage", sort=False)["passes"]:
            left -= len(passes) if stage else 0
            rows.append(
                (*key, stage, len(passes), left / len(group), passes.mean(), passes.sum() / cost)
            )
    return pd.DataFrame(rows, columns=columns)


def by_epoch(records: AnyRecords) -> pd.DataFrame:
    """Top-1 under each condition after each epoch, read one epoch at a time."""
    parts = []
    for epoch in records.epochs:
        table = records.select([*KEY, "rank"], epoch=epoch)
        table = table.append_column("right", pc.equal(table["rank"], 1))
        counts = table.group_by(KEY, use_threads=False).aggregate(
            [("right", "count"), ("right", "sum")]
        )
        parts.append(counts.to_pandas().assign(epoch=epoch))
    counted = pd.concat(parts, ignore_index=True)
    counted = counted.rename(columns={"right_count": "images", "right_sum": "correct"})
    return with_top1(counted.astype({"correct": int}))[["epoch", *KEY, *TOP1]]


def _accuracy(group: pd.DataFrame) -> dict[str, Any]:
    row = {"images": len(group), "correct": int(group["correct"].sum())}
    row |= proportion(group["correct"]).columns("top1")  # type: ignore[arg-type]
    # An attack that stops at the first wrong top-1 has not tried to break top-5.
    if group["fooled_step"].isna().all():
        return row | proportion(group["rank"] <= 5).columns("top5")
    return row


def _audit(group: pd.DataFrame) -> dict[str, Any]:
    moved = group["l2"] > 0
    return {
        "linf": group["linf"].max(),
        "l2": group["l2"][moved].mean(),
        "leak": group["leak"][moved].mean(),
        "max_leak": group["leak"].max(),
        "out_of_range": group["out_of_range"].sum(min_count=1),
        "energy_kept": group["energy_kept"].mean(),
        "passes": group["passes"].mean(),
    }


def _context(key: Key, info: RecordInfo) -> dict[str, Any]:
    band = Band.parse(key.band)
    removed = (
        key.family in ATTACKED
        and key.placement != "filter_first"
        and not band.overlaps(Band.parse(key.attack_band), *info.size)
    )
    return {
        "bins_kept": band.bins(*info.size) / (info.size[0] * info.size[1]),
        "skipped": len(info.skipped),
        "note": UNCHANGED if removed else "",
    }
