"""What a training and an evaluation share: claiming a folder, logging to W&B, and the ending."""

import logging
import platform
import re
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from lightning_freq.commands.identity import Origin
from lightning_freq.config import Config
from lightning_freq.distributed import ranks
from lightning_freq.distributed.launch import Cluster
from lightning_freq.errors import InputError, Interrupted
from lightning_freq.report.report import run_page
from lightning_freq.report.tables import write_results
from lightning_freq.report.terminal import print_findings, print_results, print_table
from lightning_freq.results.result import load_run
from lightning_freq.results.shortcuts import shortcut_table
from lightning_freq.store.files import write_text
from lightning_freq.store.ownership import is_foreign, refuse_foreign
from lightning_freq.store.run_folder import RunFolder
from lightning_freq.tracking.tracker import Tracker

DEMO_NOTICE = "The data is the synthetic demo: generated images with planted cues, not photographs."

log = logging.getLogger(__name__)


def say(message: str) -> None:
    if ranks.rank() == 0:
        log.info(message)


def folder_name(*parts: object) -> str:
    return "-".join(re.sub(r"[^\w.-]+", "_", str(part)) for part in parts)


@contextmanager
def claimed(folder: RunFolder, origin: Origin) -> Iterator[None]:
    """Lock the folder and check that it is this run's. Only the first process ever touches it."""
    first, *others = ranks.gather(origin.identity)

    def claim() -> None:
        for rank, other in enumerate(others, 1):
            if key := next((key for key in first if first[key] != other.get(key)), None):
                raise InputError(
                    f"{key} is {first[key]} on process 0 and {other.get(key)} on process {rank}. "
                    "Give every node the same settings and data."
                )
        stack.enter_context(folder.locked())
        origin.check(folder)

    with ExitStack() as stack:
        ranks.on_first(claim)
        yield


@contextmanager
def tracked(
    folder: RunFolder, config: Config, identity: Mapping[str, Any], launch: Mapping[str, Any]
) -> Iterator[Tracker]:
    """Record the launch, and open its W&B run. On other processes the tracker does nothing."""
    config = replace(config, wandb=ranks.on_first(lambda: config.wandb.placed(folder.config)))
    tracker = Tracker(config.wandb, folder.path)
    run_id = ranks.on_first(lambda: folder.begin(identity, config.to_yaml(), launch))
    if ranks.rank() == 0:
        tracker.start(run_id, identity["command"], asdict(config), tags=[str(config.band)])
    try:
        yield tracker
    except BaseException as error:
        tracker.finish(failed=True, preempted=isinstance(error, Interrupted))
        raise
    tracker.finish()


def conclude(folder: RunFolder, config: Config) -> pd.DataFrame:
    """Print the closing tables and the report's path, and return the results."""

    def read() -> pd.DataFrame:
        result = load_run(folder.path)
        results = result.results
        if not folder.config.exists():
            write_text(folder.config, config.to_yaml())
        if not folder.results.exists():
            write_results(folder, result.records.last_epoch(), results)
        if not (folder.finished and folder.report.exists()):
            # Without a report, the next launch comes here again.
            refuse_foreign(folder.report)
            folder.report.unlink(missing_ok=True)
            folder.mark_finished()
            run_page(folder.path).write(folder.report)
        print_results(results)
        if len(result.shortcuts):
            print_table(shortcut_table(result.shortcuts))
        print_findings(result.findings())
        if is_foreign(folder.report):
            print(f"{folder.report} is a file of your own. Move it to get the run's report.")
        else:
            print(f"Report: {folder.report}")
        return results

    return ranks.on_first(read)


_PACKAGES = ("lightning_freq", "torch", "torchvision", "lightning", "timm", "numpy", "pillow")


def describe_launch(cluster: Cluster, precision: str) -> dict[str, Any]:
    on_gpu = cluster.accelerator == "cuda"
    cpu = f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()})"
    return {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": {"python": platform.python_version()} | {p: version(p) for p in _PACKAGES},
        "commit": _commit(),
        "hardware": torch.cuda.get_device_name() if on_gpu else cpu,
        "nodes": cluster.nodes,
        "devices": cluster.devices,
        "threads": torch.get_num_threads(),
        "precision": precision,
    }


def _commit() -> str | None:
    """The checkout's commit, or None for an installed wheel."""
    checkout = Path(__file__).parents[2]
    if not (checkout / ".git").exists():
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        output = subprocess.run(command, cwd=checkout, capture_output=True, text=True, check=False)
    except FileNotFoundError:
        return None
    return output.stdout.strip() or None
