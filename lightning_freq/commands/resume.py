"""`resume(folder)`: continue a training or an evaluation with the settings that it has stored."""

import os
from typing import Any

import pandas as pd

from lightning_freq.commands.evaluate import evaluate
from lightning_freq.commands.lifecycle import conclude
from lightning_freq.commands.stored_settings import from_manifest
from lightning_freq.commands.train import train
from lightning_freq.config import build
from lightning_freq.distributed import ranks
from lightning_freq.distributed.launch import outside_launcher
from lightning_freq.errors import InputError
from lightning_freq.parsing import Setting, from_argument
from lightning_freq.store.run_folder import RunFolder


def resume(folder: str | os.PathLike[str], *settings: str, **parts: Any) -> pd.DataFrame:
    """Continue a run from where it stopped, or print its table if it is finished.

    Args:
        folder: The folder of a training or an evaluation.
        *settings: `key=value` texts that take the place of stored ones: devices, a moved
            `data.path`, and any code of your own, which must be named again.
        **parts: The objects that `train` or `evaluate` was given, such as `callbacks` or `model`.

    Returns:
        The run's results, with a row for each condition.

    Example:
        >>> resume("runs/demo-test_resnet-lp65", "data.workers=2")  # doctest: +SKIP
    """
    run, given = RunFolder(os.fspath(folder)), [*map(from_argument, settings)]
    if not run.command:
        raise InputError(f"{run.path} holds no run.json. Give the folder of a run or a study.")
    if any(setting.key == "out" for setting in given):
        raise InputError("resume continues a run in its own folder. Leave out= out.")
    if run.finished and not given:
        ranks.say(f"{run.path} is finished.")
        return conclude(run)
    if run.command not in ("train", "eval"):
        raise InputError(f"{run.path} was saved from Python, and has no settings to go on with.")
    stored = from_manifest(run)
    if outside_launcher():
        stored = [one for one in stored if one.key not in ("trainer.devices", "trainer.num_nodes")]
    config = build([*stored, *given, Setting("out", str(run.path))])
    return train(config, **parts) if run.command == "train" else evaluate(config, **parts)
