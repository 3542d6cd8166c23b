"""Records drawn at random from made-up models whose true effect is known."""

import numpy as np
import pandas as pd
import pyarrow as pa

from lightning_freq.report.result import Result
from lightning_freq.results.run import pooled
from lightning_freq.store.records import RecordInfo, Records, concatenated
from tests.results.made_up import rows


def run(*parts, name="model", **info):
    """A run whose records have only the columns that the parts fill."""
    tables = (pa.Table.from_pandas(p.dropna(axis=1), preserve_index=False) for p in parts)
    info = RecordInfo(**{"size": (224, 224), "bounded": ["strict", "thorough"]} | info)
    return Result(Records(concatenated(map(_as_stored, tables)), info), name=name)


def _as_stored(table):
    schema = concatenated([]).schema
    kinds = [schema.field(f.name) if f.name in schema.names else f for f in table.schema]
    return table.cast(pa.schema(kinds))


def seeds(runs, name):
    return pooled(dict(enumerate(runs)), name)


def blank(band, images=200):
    """A model that sees nothing names one class."""
    return rows(np.arange(images) % 10 == 0, band, prediction=0)


def with_margins(margins, *condition, **more):
    return rows(margins > 0, *condition, margin=margins.astype(np.float32), **more)


def under_attack(margins, loss, band="full", attack_band="full", **more):
    """Clean and attacked records. The attack takes `loss` from each margin, and stops at 0."""
    attacked = np.where(margins > 0, np.maximum(margins - loss, -0.01), margins)
    return (
        with_margins(margins, band),
        with_margins(attacked, band, "thorough", attack_band, **more),
    )


def claim(figures, name):
    return next(figure for figure in figures if figure.name == f"claim-{name}")


def estimates(figure, kind, **wanted) -> pd.DataFrame:
    table = figure.numbers[figure.numbers["kind"] == kind]
    for column, text in wanted.items():
        table = table[table[column].str.contains(text, regex=False)]
    return table


def estimate(figure, kind, **wanted) -> pd.Series:
    (position,) = estimates(figure, kind, **wanted).index
    return figure.numbers.loc[position]


def covers(row, truth):
    return row["value_low"] <= truth <= row["value_high"]
