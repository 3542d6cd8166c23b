"""A stored run, opened for drawing."""

from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from lightning_freq.reporting.results import outcomes, summarise
from lightning_freq.store.records import RecordInfo, Records
from lightning_freq.store.run_folder import RunFolder


@dataclass(frozen=True)
class Run:
    name: str
    folder: RunFolder
    records: Records

    @property
    def info(self) -> RecordInfo:
        return self.records.info

    @cached_property
    def results(self) -> pd.DataFrame:
        return summarise(self.records)

    @property
    def clean(self) -> pd.DataFrame:
        return self.results[self.results["attack"] == "none"]

    @property
    def attacked(self) -> pd.DataFrame:
        return self.results[~self.results["attack"].isin(["none", "sinusoid"])]

    def under(self, band: str, attack: str = "none", **more: object) -> pd.DataFrame:
        """The last epoch's records of one condition, indexed by image. Of several ε, the least."""
        frame = self._outcomes
        for column, value in {"band": band, "attack": attack, **more}.items():
            frame = frame[frame[column] == value]
        return frame[frame["eps"] == frame["eps"].min()]

    @cached_property
    def _outcomes(self) -> pd.DataFrame:
        return outcomes(self.records).set_index("image")
