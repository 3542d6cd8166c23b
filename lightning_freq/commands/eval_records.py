"""An evaluation's records: saved in parts while it runs, and joined when it ends."""

import time

import pyarrow.compute as pc
from PIL import Image

from lightning_freq.errors import InputError, warn
from lightning_freq.evaluation.checks import with_attack_warnings, with_chance_warning
from lightning_freq.report import pictures
from lightning_freq.report.tables import write_results
from lightning_freq.results.aggregate import summarise
from lightning_freq.results.metrics import named_metrics
from lightning_freq.store.metrics import Logged
from lightning_freq.store.records import Records
from lightning_freq.store.run_folder import RunFolder
from lightning_freq.tracking.tracker import Tracker

_SECONDS_BETWEEN_SAVES = 10
_CAUSES_OF_GUESSING = (
    "the labels (data.first_label, data.class_map), the weights, and the normalisation "
    "(model.mean, model.std)"
)


class Parts:
    """Saves records in small files, every few seconds and when the evaluation ends or fails."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._pending: list[Records] = []
        self._saved_at = time.monotonic()

    def add(self, records: Records) -> None:
        self._pending.append(records)
        if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self.close()

    def close(self) -> None:
        pending, self._pending = self._pending, []
        if pending:
            self._folder.add_part(Records.join(pending))
            self._saved_at = time.monotonic()


def saved_images(folder: RunFolder) -> set[str]:
    records = folder.read_records()
    if records is None:
        return set()
    return {*pc.unique(records.table["image"]).to_pylist(), *records.info.skipped}


def finish(folder: RunFolder, tracker: Tracker, outputs: int, picture: Image.Image | None) -> None:
    records = folder.read_records()
    if records is None or not len(records.table):
        raise InputError("every image is damaged. `lightning-freq check` lists the causes.")
    records = with_chance_warning(with_attack_warnings(records), outputs, _CAUSES_OF_GUESSING)
    for doubt in records.info.warnings:
        warn(doubt)
    records.write(folder.records)
    folder.remove_parts()
    results = summarise(records)
    write_results(folder, records, results)
    logged = Logged(0, 0, named_metrics(records, results))
    folder.metrics.truncate(0)
    folder.metrics.append(logged)
    if picture is not None:
        pictures.save(picture, folder.examples)
    tracker.log_evaluation(logged, records, results, picture)
