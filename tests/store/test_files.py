import resource
import signal
from pathlib import Path

import pandas as pd
import pytest
import torch

from lightning_freq.errors import InputError, RunError
from lightning_freq.store.checkpoints import Checkpoints
from lightning_freq.store.files import write_text
from lightning_freq.store.metrics import Logged, MetricsFile
from lightning_freq.store.run_folder import RunFolder


def two_checkpoints():
    checkpoints = Checkpoints(Path("checkpoints"))
    for step in (1, 2):
        checkpoints.save({"step": step, "weights": torch.zeros(10_000)})
    return checkpoints


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:5000], lambda b: b[:20_000] + b"x" + b[20_001:]]
)
def test_a_damaged_checkpoint_falls_back_to_the_previous_one_and_says_so(damage, caplog):
    checkpoints = two_checkpoints()
    checkpoints.last.write_bytes(damage(checkpoints.last.read_bytes()))
    assert checkpoints.load_newest()["step"] == 1
    assert "gives way to previous.ckpt, and is kept as last.kept.ckpt" in caplog.text


def test_a_write_that_fails_half_way_keeps_the_last_checkpoint():
    checkpoints, limits = two_checkpoints(), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000_000, limits[1]))
    try:
        with pytest.raises(RunError, match=r"cannot write checkpoints/last\.ckpt"):
            checkpoints.save({"step": 3, "weights": torch.zeros(3_000_000)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert checkpoints.load_newest()["step"] == 2
    assert sorted(file.name for file in Path("checkpoints").iterdir()) == [
        "last.ckpt",
        "previous.ckpt",
    ]


def test_a_row_cut_short_by_a_kill_is_not_read():
    metrics, logged = MetricsFile(Path("metrics.csv")), Logged(0, 5, {"train/loss": 0.25})
    metrics.truncate(0)
    metrics.append(logged)
    with metrics.path.open("a") as file:
        file.write("0,6,train/loss,0.")
    assert metrics.read() == [logged]


def test_a_folder_from_a_later_release_is_refused():
    Path("run.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="Upgrade"):
        RunFolder(".").read_manifest()


@pytest.mark.parametrize("has_copy", [True, False])
@pytest.mark.parametrize(
    "edit",
    [lambda b: b + b",,my mean,0.5\n", lambda b: b.replace(b"\n", b"\r\n,,,\r\n", 1)],
)
def test_an_edited_metrics_file_is_kept_and_the_rows_go_on(edit, has_copy):
    metrics = MetricsFile(Path("metrics.csv"))
    first, second = (Logged(0, step, {"train/loss": 1e-5 / step}) for step in (1, 2))
    metrics.append(first)
    metrics.path.write_bytes(edited := edit(metrics.path.read_bytes()))
    if not has_copy:
        Path(".metrics.csv").unlink()
    metrics.append(second)
    assert Path("metrics.kept.csv").read_bytes() == edited
    assert metrics.read() == [first, second]
    assert pd.read_csv(metrics.path)["step"].tolist() == [1, 2]


def test_each_edit_is_kept_under_a_name_of_its_own():
    for turn in range(3):
        write_text(Path("a.csv"), "ours")
        write_text(Path("a.csv"), "ours again")
        Path("a.csv").write_text(f"edit {turn}")
    texts = {file.name: file.read_text() for file in Path().glob("a.*")}
    assert texts == {"a.kept.csv": "edit 0", "a.kept2.csv": "edit 1", "a.csv": "edit 2"}
