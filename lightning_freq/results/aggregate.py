"""The tables that a run's records give: by condition, class, budget, stage and epoch."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from lightning_freq.results.keys import (
    ATTACK,
    ATTACKED,
    BLACK_BOX,
    CLEAN,
    DISTANCE,
    KEY,
    THREAT,
    UNCHANGED,
    WORST_CASE,
    Key,
)
from lightning_freq.results.statistics import Estimate, exact_interval, paired, seed_interval
from lightning_freq.spectral import Band
from lightning_freq.store.records import AnyRecords, RecordInfo

TOP1 = ["images", "top1", "top1_low", "top1_high"]
_SUBSET = ["top1_subset", "top1_subset_low", "top1_subset_high"]
_RESULT_COLUMNS = [
    *("epoch", *KEY, "images", "correct", "top1", "top1_low", "top1_high"),
    *("top5", "top5_low", "top5_high", *_SUBSET),
    *("reference_top1", "change", "change_low", "change_high", "p_value"),
    *("linf", "l2", "leak", "max_leak", "out_of_range", "passes"),
    *("bins_kept", "energy_kept", "border_share", "skipped", "not_measured", "note"),
]
_SUMMARISED = [
    *("label", "rank_subset", "fooled_step", "linf", "l2", "leak", "out_of_range"),
    *("energy_kept", "border_share", "passes", "masked"),
]
_TRAINING_COUNTS = ["training_images_left_out", "training_images_kept", "chose_checkpoint"]
_LARGEST_OVER_SEEDS = [
    *("linf", "max_leak", "out_of_range", "skipped", "not_measured", "note"),
    *("collapsed", "epoch", *_TRAINING_COUNTS),
]
_TIMES_TOO_OFTEN, _MOST = 3, 0.5
COLLAPSED = (
    f"A class is collapsed (†) if the model answers with it over {_TIMES_TOO_OFTEN} times as often "
    "as it occurs, or for most images of the other classes. Its high top-1 then says little."
)
_CLASS_COLUMNS = [
    *(*KEY, "label", "class", "images", "correct", "top1", "top1_low", "top1_high"),
    *("predicted", "precision", "false_positive_rate", "collapsed"),
]


class LastEpoch:
    """Some columns of the last epoch's records. It is as large as the run, so nothing keeps it.

    A record without a `rank` is not measured: its attack said nothing of the model's robustness.
    """

    def __init__(self, records: AnyRecords, columns: Sequence[str], **wanted: Any) -> None:
        wanted["epoch"] = records.epochs[-1:]
        ids = records.select(["image"], **wanted)["image"]
        images = pc.unique(ids)
        self.images = pd.Index(images.to_pandas(), name="image")
        names = ["rank", *columns]
        stored = [name for name in names if name in records.columns]
        # A row for each record. Its `image` is a position in `images`.
        self.numbers = records.select(stored, **wanted).to_pandas().reindex(columns=names)
        self.numbers["image"] = pc.index_in(ids, images).to_numpy()
        self.numbers["correct"] = self.numbers["rank"] == 1
        self._rows = _rows_by_condition(records.select(KEY, **wanted))
        self._worst_cases = _worst_cases(list(self._rows), records.info.bounded)

    def groups(self) -> Iterator[tuple[Key, pd.DataFrame]]:
        """The records of each condition and each worst case, in the order of the tables."""
        for key in sorted([*self._rows, *self._worst_cases], key=Key.order):
            if key in self._rows:
                yield key, self.numbers.take(self._rows[key])
            elif len(worst := self._worst_records(self._worst_cases[key])):
                yield key, worst

    def _worst_records(self, attacks: list[Key]) -> pd.DataFrame:
        parts = {key: self.numbers.take(self._rows[key]) for key in attacks}
        measured = [key for key in attacks if parts[key]["rank"].notna().any()]
        # Alone, the black-box attacks are too weak to stand in for those that were masked.
        if measured != attacks and all(key.attack in BLACK_BOX for key in measured):
            return next(parts[key] for key in attacks if key not in measured)
        tried = pd.concat(parts[key] for key in measured)
        # An image that one attack never saw would count as having survived it.
        tried = tried[tried.groupby("image")["rank"].transform("size") == len(measured)]
        # A fooled image is the worst, then one that is not measured, then one that survived.
        worst = tried.loc[tried["rank"].fillna(1.5).groupby(tried["image"]).idxmax()]
        if "passes" in tried:
            passes = tried.groupby("image")["passes"].sum(min_count=len(measured))
            worst = worst.assign(passes=passes.to_numpy())
        return worst


class Summary:
    """The results of one seed, and all that a paired test needs, from one reading of its records.

    Right, wrong or not shown takes two bits for each image and condition.
    """

    def __init__(self, records: AnyRecords) -> None:
        epoch = LastEpoch(records, _SUMMARISED)
        labels = epoch.numbers[["image", "label"]].drop_duplicates("image")["label"]
        self.labels = pd.Series(labels.to_numpy(), epoch.images, name="label")
        self._correct: dict[Key | None, pa.Array] = {}
        rows = {}
        for key, attempted in epoch.groups():
            group = attempted.dropna(subset="rank")
            right, unseen = np.zeros(len(labels), bool), np.ones(len(labels), bool)
            right[group["image"]], unseen[group["image"]] = group["correct"], False
            self._correct[key] = pa.array(right, mask=unseen)
            rows[key] = _accuracy(group) | _audit(group) | _context(key, attempted, records.info)
        self.not_measured = {key for key, row in rows.items() if not row["images"]}
        for key, row in rows.items():
            row |= {"epoch": records.epochs[-1], **key._asdict()}
            row |= change_columns(self.correct, key, records.info.band)
        table = pd.DataFrame(rows.values(), columns=_RESULT_COLUMNS)
        if table["top1_subset"].isna().all():
            table = table.drop(columns=_SUBSET)
        counts = {name: getattr(records.info, name) for name in _TRAINING_COUNTS}
        table = table.assign(**{name: count for name, count in counts.items() if count})
        self.results = table.astype({"out_of_range": "Int64"})

    def correct(self, key: Key | None) -> pd.Series:
        """Indexed by image, and empty for a condition that was not measured."""
        images = self.labels.index
        if key not in self._correct:
            return pd.Series([], images[:0], bool)
        stored = self._correct[key]
        seen = stored.is_valid().to_numpy(zero_copy_only=False)
        right = stored.drop_null().to_numpy(zero_copy_only=False)
        return pd.Series(right, images if seen.all() else images[seen])


def clean_key(band: str) -> Key:
    return Key(band, "none", "", "filter_first", 0.0, 0, "", "", CLEAN)


def change_columns(correct: Callable[[Key], Any], key: Key, training_band: str) -> dict[str, float]:
    """A perturbed condition is set against its clean band, and that against the training band."""
    reference = clean_key(training_band if key.family == CLEAN else key.band)
    if key == reference or (pair := paired(correct(reference), correct(key))) is None:
        return {}
    return {"reference_top1": pair.first} | pair.change_columns()


def mean_over_seeds(rows: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """One row for each value of `keys`, from a table with a column `seed`."""
    columns = list(rows.columns.drop("seed"))
    if not len(rows):
        return rows[columns]
    how = dict.fromkeys(rows, "first") | dict.fromkeys(rows.select_dtypes("number"), "mean")
    # The seeds see the same images, so more seeds are not more images.
    how |= dict.fromkeys(_LARGEST_OVER_SEEDS, "max") | {"images": "min"}
    groups = rows.groupby(keys, sort=False)
    table = groups.agg({name: how[name] for name in columns if name not in keys})
    table["seeds"] = groups.size()
    for name in {"top1", "top5", "top1_subset"} & {*rows}:
        spread = table[name], groups[name].std(), groups[name].count(), table["images"]
        ends = seed_interval(*(column.to_numpy(float) for column in spread))
        table[f"{name}_low"], table[f"{name}_high"] = ends
    table = table.reset_index()[[*columns, "seeds"]]
    if "top1" not in rows:
        return table
    by_seed = rows.pivot(index=keys, columns="seed", values="top1").add_prefix("top1_seed")
    table = table.join(by_seed, on=keys)
    # A mean over only the seeds whose attack worked would not be the experiment's.
    figures = table.columns.str.match("top|correct|reference|change|p_value")
    table.loc[table["images"] == 0, figures] = np.nan
    return table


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
        key._asdict() | {"budget": budget, "images": len(right)} | _share(right).columns("top1")
        for (key, budget), right in survivors(records).items()
    ]
    return pd.DataFrame(rows, columns=[*KEY, "budget", *TOP1])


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
    is_staged = pc.field("stage").is_valid() & pc.field("fooled_step").is_valid()
    frame = table.filter(is_staged).to_pandas()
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
        table = table.append_column("right", pc.equal(table["rank"], 1)).drop_null()
        counts = table.group_by(KEY, use_threads=False).aggregate(
            [("right", "count"), ("right", "sum")]
        )
        parts.append(counts.to_pandas().assign(epoch=epoch))
    counted = pd.concat(parts, ignore_index=True)
    counted = counted.rename(columns={"right_count": "images", "right_sum": "correct"})
    return with_top1(counted.astype({"correct": int}))[["epoch", *KEY, *TOP1]]


def gradient_spectra(records: AnyRecords) -> pd.DataFrame:
    """The mean share of the input gradient's energy at each radius, for each epoch."""
    rows = []
    for epoch in records.epochs:
        spectra = records.select(["gradient_spectrum"], epoch=epoch)["gradient_spectrum"]
        # An image with a zero gradient has no spectrum, and must not dilute the others'.
        energy = np.sum(spectra.drop_null().to_pylist(), axis=0, dtype=float)
        if total := energy.sum():
            rows += [(epoch, radius, share) for radius, share in enumerate(energy / total)]
    return pd.DataFrame(rows, columns=["epoch", "radius", "share"])


def _rows_by_condition(table: pa.Table) -> dict[Key, np.ndarray]:
    numbered = table.append_column("row", pa.array(np.arange(len(table))))
    groups = numbered.group_by(KEY, use_threads=False).aggregate([("row", "list")])
    return {
        Key(**key): rows.values.to_numpy()
        for key, rows in zip(groups.select(KEY).to_pylist(), groups["row_list"], strict=True)
    }


def _worst_cases(keys: Sequence[Key], bounded: Sequence[str]) -> dict[Key, list[Key]]:
    """The attacks of each worst case: several that respect ε, and were allowed the same."""
    alike = defaultdict(list)
    for key in keys:
        if key.family == ATTACK and key.attack in bounded:
            alike[tuple(getattr(key, name) for name in THREAT)].append(key)
    found = {}
    for attacks in alike.values():
        if len(attacks) > 1:
            steps = max(key.steps for key in attacks)
            found[attacks[0]._replace(attack=WORST_CASE, steps=steps, variant="")] = attacks
    return found


def _share(right: pd.Series) -> Estimate:
    low, high = exact_interval(int(right.sum()), len(right))
    return Estimate(float(right.mean()), float(low), float(high))


def _accuracy(group: pd.DataFrame) -> dict[str, Any]:
    row: dict[str, Any] = {"images": len(group), "correct": int(group["correct"].sum())}
    if not len(group):
        return row
    row |= _share(group["correct"]).columns("top1")
    # An attack that stops at the first wrong top-1 has not tried to break any other figure.
    if group["fooled_step"].isna().all():
        row |= _share(group["rank"] <= 5).columns("top5")
        if group["rank_subset"].notna().all():
            row |= _share(group["rank_subset"] == 1).columns("top1_subset")
    return row


def _audit(group: pd.DataFrame) -> dict[str, Any]:
    moved = group["l2"] > 0
    energy = group["energy_kept"].where(group["border_share"].notna()).sum()
    border = (group["energy_kept"] * group["border_share"]).sum()
    return {
        "linf": group["linf"].max(),
        "l2": group["l2"][moved].mean(),
        "leak": group["leak"][moved].mean(),
        "max_leak": group["leak"].max(),
        "out_of_range": group["out_of_range"].sum(min_count=1),
        "energy_kept": group["energy_kept"].mean(),
        "border_share": border / energy if energy else np.nan,
        "passes": group["passes"].mean(),
    }


def _context(key: Key, attempted: pd.DataFrame, info: RecordInfo) -> dict[str, Any]:
    return {
        "bins_kept": Band.parse(key.band).bins(*info.size) / (info.size[0] * info.size[1]),
        "skipped": len(info.skipped),
        "not_measured": int(attempted["rank"].isna().sum()),
        "note": _note(key, attempted, info.size),
    }


def _note(key: Key, attempted: pd.DataFrame, size: tuple[int, int]) -> str:
    if attempted["rank"].isna().all():
        if attempted["masked"].eq(True).any():
            return "not measured: the gradients are masked"
        return "not measured: the attack failed where ε allows any image"
    is_filtered = key.family in (*ATTACKED, DISTANCE) and key.placement != "filter_first"
    if is_filtered and not Band.parse(key.band).overlaps(Band.parse(key.attack_band), *size):
        return UNCHANGED
    return ""


def per_class(records: AnyRecords, families: Sequence[str]) -> pd.DataFrame:
    """A row for each class and condition. A class's top-1 is its recall."""
    epoch = LastEpoch(records, ["label", "prediction"], family=list(families))
    rows = [(*key, *counts) for key, group in epoch.groups() for counts in _class_counts(group)]
    if not rows:
        return pd.DataFrame(columns=_CLASS_COLUMNS)
    table = pd.DataFrame(rows, columns=[*KEY, "label", "images", "correct", "predicted", "total"])
    predicted, total = table["predicted"], table["total"]
    false, others = predicted - table["correct"], total - table["images"]
    # By the low end of an interval, so that chance flags no class among a thousand small ones.
    least_share, least_rate = exact_interval(predicted, total)[0], exact_interval(false, others)[0]
    too_often = least_share > _TIMES_TOO_OFTEN * table["images"] / total
    table["class"] = class_names(table["label"], records.info)
    table["precision"] = table["correct"] / predicted.replace(0, np.nan)
    table["false_positive_rate"] = false / others.replace(0, np.nan)
    table["collapsed"] = too_often | (least_rate > _MOST)
    return with_top1(table)[_CLASS_COLUMNS]


def _class_counts(records: pd.DataFrame) -> list[tuple[int, int, int, int, int]]:
    """For each class in one condition: its label, images, right ones, answers, and all images."""
    measured = records["rank"].notna().to_numpy()
    labels, correct, predictions = (
        records[name].to_numpy()[measured] for name in ("label", "correct", "prediction")
    )
    images, right = Counter(labels.tolist()), Counter(labels[correct].tolist())
    answers = Counter(predictions.tolist())
    return [(one, images[one], right[one], answers[one], len(labels)) for one in sorted(images)]


def class_names(labels: Iterable[int], info: RecordInfo) -> list[str]:
    return [info.classes[i] if 0 <= i < len(info.classes) else str(i) for i in labels]


def daggers(table: pd.DataFrame) -> list[str]:
    return [" †" if collapsed else "" for collapsed in table["collapsed"]]
