"""Finds the runs below a folder, and those among them that differ only in their seed."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from lightning_freq.errors import InputError
from lightning_freq.results.run import AnyRun, pooled
from lightning_freq.store.run_folder import RunFolder

_SEED_IN_NAME = re.compile(r"[-_/ ]?seed[-_=]?\d+")


def is_run(path: Path) -> bool:
    folder = RunFolder(path)
    return folder.manifest.exists() or folder.records.exists()


def runs_below(path: Path, kind: type[AnyRun]) -> list[AnyRun]:
    """The runs with records in a folder and in the folders of that folder."""
    found = [inner for depth in ("*", "*/*") for inner in path.glob(f"{depth}/") if is_run(inner)]
    # lp8 before lp10.
    found.sort(key=lambda inner: re.sub(r"\d+", lambda digits: digits[0].zfill(12), str(inner)))
    runs = [run for inner in found if (run := kind.open(inner, str(inner.relative_to(path))))]
    if not runs:
        raise InputError(f"{path} is not a run or a study, and holds no run with records.")
    return runs


def with_seeds_pooled(runs: Sequence[AnyRun]) -> list[AnyRun]:
    groups: dict[object, list[tuple[int, AnyRun]]] = defaultdict(list)
    for place, run in enumerate(runs):
        experiment, seed = (run.folder and run.folder.replicate) or (place, 0)
        groups[experiment].append((seed, run))
    found: list[AnyRun] = []
    for group in groups.values():
        # Two runs of one seed are copies, or differ in something that their settings do not show.
        if len(dict(group)) < len(group) or len(group) == 1:
            found += [run for _, run in group]
        else:
            names = dict.fromkeys(_SEED_IN_NAME.sub("", run.name) or "runs" for _, run in group)
            found.append(pooled(dict(group), " + ".join(names)))
    return found
