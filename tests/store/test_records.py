import resource
from pathlib import Path

import pyarrow as pa
import pytest

from lightning_freq import InputError, load_run
from lightning_freq.store import records
from lightning_freq.store.records import Records, StoredRecords, concatenated

FILE = Path("records.parquet")


def add_epoch(epoch, predictions):
    columns = {"epoch": [epoch] * len(predictions), "prediction": predictions}
    table = pa.table({name: pa.array(values, pa.int32()) for name, values in columns.items()})
    Records(concatenated([table])).append_to(FILE, epoch)


@pytest.fixture
def large(monkeypatch):
    """Every file is too large to be held in memory."""
    monkeypatch.setattr(records, "_MAX_BYTES_HELD", 0)


@pytest.mark.usefixtures("large")
def test_more_runs_can_be_loaded_than_files_can_be_open():
    add_epoch(0, [1, 2])
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        runs = [load_run(".") for _ in range(260)]
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        with pytest.raises(OSError, match="Too many open files"):
            StoredRecords(FILE)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(runs[0].records.table) == 2


@pytest.mark.usefixtures("large")
def test_records_keep_their_epochs_while_the_run_goes_on_and_refuse_changed_ones():
    add_epoch(0, [1, 2])
    stored = StoredRecords(FILE)
    add_epoch(1, [3, 4])
    assert stored.select(["prediction"])["prediction"].to_pylist() == [1, 2]
    assert stored.read_all().epochs == [0]
    add_epoch(0, [2, 1])
    with pytest.raises(InputError, match="Load the run again"):
        stored.read_all()


def test_small_records_outlive_their_file():
    add_epoch(0, [1, 2])
    stored = StoredRecords(FILE)
    FILE.write_text("gone")
    assert stored.read_all().table["prediction"].to_pylist() == [1, 2]
    with pytest.raises(InputError, match="is damaged"):
        StoredRecords(FILE)
