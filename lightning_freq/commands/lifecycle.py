"""What a training and an evaluation share: claiming a folder, logging to W&B, and the ending."""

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

from lightning_freq.commands.identity import RunIdentity
from lightning_freq.commands.stored_settings import resume_command, to_manifest
from lightning_freq.config import Config
from lightning_freq.distributed import failures, ranks
from lightning_freq.distributed.launch import Cluster
from lightning_freq.errors import InputError, Interrupted
from lightning_freq.report.report import run_page
from lightning_freq.report.result import load_run
from lightning_freq.report.terminal import print_findings
from lightning_freq.store.files import is_foreign, write_text
from lightning_freq.store.identity import digest, read_images
from lightning_freq.store.run_folder import RunFolder
from lightning_freq.tracking.tracker import Tracker, sweep_trial

DEMO_NOTICE = "The data is the synthetic demo: generated images with planted cues, not photographs."


def folder_name(*parts: object) -> str:
    return "-".join(re.sub(r"[^\w.-]+", "_", str(part)) for part in parts)


def default_out(*parts: object) -> str:
    """Each trial of a sweep has a folder of its own, whatever setting the sweep varies."""
    trial = sweep_trial()
    return "runs/" + (folder_name(*parts, trial) if trial else folder_name(*parts))


@contextmanager
def claimed(folder: RunFolder, identity: RunIdentity) -> Iterator[pd.DataFrame]:
    """Lock the folder and check that it is this run's. Gives the list of its images.

    Only the first process ever touches the folder.
    """
    first, *others = ranks.gather(identity.fixed)

    def claim() -> pd.DataFrame | None:
        for rank, other in enumerate(others, 1):
            if key := next((key for key in first if first[key] != other.get(key)), None):
                raise InputError(
                    f"{key} is {first[key]} on process 0 and {other.get(key)} on process {rank}. "
                    "Give every node the same settings and data."
                )
        stack.enter_context(folder.locked())
        folder.make_room()
        return identity.check(folder)

    with ExitStack() as stack:
        listed = identity.list_images(folder, ranks.on_first(claim))
        try:
            yield listed
        except Interrupted as stop:
            command = resume_command(folder, identity.config)
            raise Interrupted(command, by_user=stop.by_user) from None


@contextmanager
def tracked(
    folder: RunFolder, identity: RunIdentity, launch: Mapping[str, Any], **entries: Any
) -> Iterator[Tracker]:
    """Record the launch, and open its W&B run. On other processes the tracker does nothing.

    `entries` go into run.json.
    """
    config = identity.config
    config = replace(config, wandb=ranks.on_first(lambda: config.wandb.placed(folder.config)))
    tracker = Tracker(config.wandb, folder.path)

    def begin() -> str:
        listed = read_images(folder.images)
        roles = () if listed is None else listed.groupby("role")["checksum"]
        content = {role: digest(sums.tolist()) for role, sums in roles}
        manifest = {
            "identity": identity.fixed,
            "content": content,
            "trial": folder.read_manifest().get("trial") or sweep_trial(),
            **entries,
            **to_manifest(config),
        }
        adjustable = {"measuring": identity.measuring, "callbacks": identity.callbacks}
        return folder.begin(manifest, config.to_yaml(), {**launch, **adjustable})

    run_id = ranks.on_first(begin)
    with ExitStack() as stack:
        if ranks.rank() == 0:
            stack.enter_context(folder.status.running())
            # A trial that is resumed by hand stays the sweep's run.
            run_id = sweep_trial() or folder.read_manifest()["trial"] or run_id
            tracker.start(run_id, identity.fixed["command"], asdict(config), [str(config.band)])
        try:
            with failures.explained():
                yield tracker
        except BaseException as error:
            tracker.finish(error)
            raise
        tracker.finish()


def conclude(folder: RunFolder, config: Config | None = None) -> pd.DataFrame:
    """Print the closing tables and the report's path, and return the results."""

    def read() -> pd.DataFrame:
        result = load_run(folder.path)
        results = result.results
        if config is not None and not folder.config.exists():
            write_text(folder.config, config.to_yaml())
        if not folder.results.exists():
            result.write_tables(folder)
        if not (folder.finished and folder.report.exists()):
            # Without a report, the next launch comes here again.
            if not is_foreign(folder.report):
                folder.report.unlink(missing_ok=True)
            folder.update_manifest(finished=True)
            run_page(folder.path).write(folder.report)
        result.print_tables()
        print_findings(result.findings())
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
