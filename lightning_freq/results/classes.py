"""Results for each class, with what shows that a high accuracy is only a collapse."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from lightning_freq.results.aggregate import LastEpoch, with_top1
from lightning_freq.results.keys import KEY
from lightning_freq.results.statistics import exact_interval
from lightning_freq.store.records import AnyRecords, RecordInfo

_TIMES_TOO_OFTEN, _MOST = 3, 0.5
COLLAPSED = (
    f"A class is collapsed (†) if the model answers with it over {_TIMES_TOO_OFTEN} times as often "
    "as it occurs, or for most images of the other classes. Its high top-1 then says little."
)
_COLUMNS = [
    *(*KEY, "label", "class", "images", "correct", "top1", "top1_low", "top1_high"),
    *("predicted", "precision", "false_positive_rate", "collapsed"),
]


def per_class(records: AnyRecords, families: Sequence[str]) -> pd.DataFrame:
    """A row for each class and condition. A class's top-1 is its recall."""
    epoch = LastEpoch(records, ["label", "prediction"], family=list(families))
    measured = ((key, group.dropna(subset="rank")) for key, group in epoch.groups())
    parts = [class_counts(group).assign(**key._asdict()) for key, group in measured if len(group)]
    if not parts:
        return pd.DataFrame(columns=_COLUMNS)
    table = pd.concat(parts, ignore_index=True)
    return table.assign(**{"class": class_names(table["label"], records.info)})[_COLUMNS]


def class_counts(records: pd.DataFrame) -> pd.DataFrame:
    """Recall, precision and false-positive rate of each class, from one condition's records."""
    table = records.groupby("label")["correct"].agg(images="size", correct="sum")
    predicted = records["prediction"].value_counts().reindex(table.index, fill_value=0)
    false, others = predicted - table["correct"], len(records) - table["images"]
    # By the low end of an interval, so that chance flags no class among a thousand small ones.
    least_share = exact_interval(predicted.to_numpy(), len(records))[0]
    least_rate = exact_interval(false.to_numpy(), others.to_numpy())[0]
    too_often = least_share > _TIMES_TOO_OFTEN * table["images"] / len(records)
    table = table.assign(
        predicted=predicted,
        precision=table["correct"] / predicted.replace(0, np.nan),
        false_positive_rate=false / others.replace(0, np.nan),
        collapsed=too_often | (least_rate > _MOST),
    )
    return with_top1(table.reset_index())


def class_names(labels: Iterable[int], info: RecordInfo) -> list[str]:
    return [info.classes[i] if 0 <= i < len(info.classes) else str(i) for i in labels]


def daggers(table: pd.DataFrame) -> list[str]:
    return [" †" if collapsed else "" for collapsed in table["collapsed"]]
