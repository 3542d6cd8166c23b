"""Which records belong to each condition, and which images each condition left right."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from lightning_freq.results.keys import ATTACK, KEY, THREAT, WORST_CASE, Key
from lightning_freq.store.records import AnyRecords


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
