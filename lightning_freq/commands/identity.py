"""The identity of a run: the settings, code, weights and images that decide its result.

`train` and `eval` both ask it whether a folder holds the run that is wanted. Seeds pool where
identities differ only in the seed.
"""

import inspect
import shlex
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from lightning_freq.commands.stored_settings import resume_command, typed
from lightning_freq.config import Config
from lightning_freq.data.decode import DamagedImage
from lightning_freq.data.image_set import (
    MEASURED_BYTES,
    TRAINING_BYTES,
    ImageSet,
    checksums,
    ids_to_checksum,
)
from lightning_freq.distributed import ranks
from lightning_freq.effects import Effect, with_effects
from lightning_freq.errors import InputError, quoted
from lightning_freq.evaluation import corruptions
from lightning_freq.store.identity import (
    SAMPLES,
    TRAINED_ON,
    differences,
    read_images,
    write_images,
)
from lightning_freq.store.run_folder import RunFolder
from lightning_freq.training.user_objects import describe_class, is_users

_SAMPLE_COUNT = 16
_FIXED = {
    "train": (Effect.BOTH, Effect.WEIGHTS),
    "eval": (Effect.BOTH, Effect.MEASUREMENTS),
}

UsedImages = Callable[[RunFolder, list[str]], Collection[str]]


def settings_with(config: Config, *effects: Effect) -> dict[str, Any]:
    keys = {key for key, _, effect in with_effects(config) if effect in effects}
    return {key: value for key, value in config.flat().items() if key in keys}


def fixed_settings(command: str, config: Config) -> dict[str, Any]:
    """The settings that may not change once a run of this command has begun."""
    return settings_with(config, *_FIXED[command])


@dataclass(frozen=True)
class RunIdentity:
    config: Config
    fixed: Mapping[str, Any]
    """The settings and digests that every launch must share. Paths are not among them."""
    measuring: Mapping[str, Any]
    callbacks: Sequence[str]
    """These two may change between the launches of a training, until it is finished."""
    images: Mapping[str, ImageSet]
    """By their role."""
    trained_on: UsedImages
    """Which of some training images have gone into the weights so far."""

    def check(self, folder: RunFolder) -> pd.DataFrame | None:
        """Refuse a folder whose run has other settings. Returns its stored list of images."""
        if not folder.has_progress:
            return None
        stored = folder.read_manifest()["identity"]
        if changed := differences(stored, self.fixed, Config().flat()):
            causes = changed[:1] if changed[0].startswith("command ") else changed
            raise self._refusal(folder, f"with other settings: {'; '.join(causes)}")
        listed = read_images(folder.images)
        if listed is None and SAMPLES in stored:
            # Of an unfinished run, a few images may have been mended.
            allowed = 0 if folder.finished else _SAMPLE_COUNT / 2
            if np.not_equal(stored[SAMPLES], self.fixed[SAMPLES]).sum() > allowed:
                raise self._other_content(folder, "")
        return listed

    def check_finished(self, folder: RunFolder) -> None:
        """A finished training keeps the callbacks and the table that it ended with."""
        launch = folder.read_manifest()["launches"][-1]
        if launch["callbacks"] is not None and (
            changed := differences(launch, {"callbacks": self.callbacks}, {})
        ):
            raise self._refusal(folder, f"with other settings: {changed[0]}")
        defaults = Config().flat()
        if changed := differences(launch["measuring"], self.measuring, defaults):
            # Unlike `train`, `eval` attacks only when it is told to.
            asked = {k: v for k, v in self.config.flat().items() if k in self.measuring}
            asked["attack.method"] = asked["attack.method"] or "fpgd"
            words = [f"{k}={typed(k, v)}" for k, v in asked.items() if v != defaults[k]]
            command = ["lightning-freq", "eval", f"model.checkpoint={folder.path}", *words]
            raise InputError(
                f"{folder.path} is finished, and its table was measured with other settings: "
                f"{'; '.join(changed)}. To measure its weights again: {shlex.join(command)}"
            )

    def list_images(self, folder: RunFolder, stored: pd.DataFrame | None) -> pd.DataFrame:
        """Store every image's checksum, and refuse other content in one that the run has used.

        The first launch reads all the images, and later ones a sample. Every process must call it.
        """
        parts = [_listing(role, images, stored) for role, images in self.images.items()]
        listed = pd.concat(parts, ignore_index=True)
        return ranks.on_first(lambda: self._store(folder, listed))

    def _store(self, folder: RunFolder, listed: pd.DataFrame) -> pd.DataFrame:
        is_changed = (listed["before"] != listed["checksum"]).fillna(False)
        used: list[str] = []
        for role, images in self.images.items():
            changed = listed.loc[is_changed & (listed["role"] == role), "image"]
            # A damaged image is named when the run meets it. Whatever mends it is then taken.
            damaged = [] if folder.finished else [n for n in changed if _is_damaged(images, n)]
            listed.loc[changed.index[changed.isin(damaged)], "checksum"] = pd.NA
            if whole := changed[~changed.isin(damaged)].tolist():
                used += self._used(folder, role, whole)
        if used:
            raise self._other_content(folder, f": {quoted(used)}")
        if not listed["checksum"].equals(listed.pop("before")):
            write_images(listed, folder.images)
        return listed

    def _used(self, folder: RunFolder, role: str, changed: list[str]) -> Collection[str]:
        if folder.finished:
            return changed
        if role == TRAINED_ON:
            return self.trained_on(folder, changed)
        return sorted(folder.measured_images().intersection(changed))

    def _other_content(self, folder: RunFolder, which: str) -> InputError:
        return InputError(
            f"{folder.path} holds a run on images with the same names as before, and other "
            f"content{which}. Restore them to continue it, or give another out=FOLDER."
        )

    def _refusal(self, folder: RunFolder, cause: str) -> InputError:
        return InputError(
            f"{folder.path} holds a run {cause}. For a new run, give another out=FOLDER. "
            f"To continue this one as it began: {resume_command(folder, self.config)}"
        )


def run_identity(
    command: str,
    config: Config,
    images: Mapping[str, ImageSet],
    found: Mapping[str, Any],
    callbacks: Sequence[object] = (),
    trained_on: UsedImages = lambda _, changed: changed,
) -> RunIdentity:
    """The identity of a training or an evaluation.

    Args:
        command: "train" or "eval".
        config: Its settings. Each counts unless its mark in `effects.py` says otherwise.
        images: Its images by their role, the training images first.
        found: Digests of its weights and code, and resolved values. An entry under a setting's
            key takes the place of that setting, which may hold a path.
        callbacks: The user's callbacks.
        trained_on: Which of some training images a folder's run has used so far.
    """
    sets = list(images.values())
    found = {**found, "eval.corruptions": corruptions.fingerprint(config.eval.corruptions)}
    names = ("training data", "validation data") if command == "train" else ("data",)
    measuring = settings_with(config, Effect.MEASUREMENTS) if command == "train" else {}
    fixed = {
        "command": command,
        **fixed_settings(command, config),
        **{key: value for key, value in found.items() if key not in measuring},
        **{name: each.fingerprint() for name, each in zip(names, sets, strict=True)},
        SAMPLES: _samples(sets[0]),
    }
    measuring = {key: found.get(key, value) for key, value in measuring.items()}
    described = [f"{describe_class(type(one))}({_plain_settings(one)})" for one in callbacks]
    return RunIdentity(config, fixed, measuring, described, images, trained_on)


def _plain_settings(part: object) -> str:
    """Of Lightning's own classes, only the arguments: their other attributes are state."""
    values = vars(part)
    if not is_users(type(part).__module__):
        arguments = inspect.signature(type(part)).parameters
        values = {name: values[name] for name in values if name.lstrip("_") in arguments}
    return ", ".join(f"{name}={value!r}" for name, value in values.items() if _is_plain(value))


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return _is_plain(list(value.items()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float | np.number | None)


def _samples(images: ImageSet) -> list[int]:
    rows = np.linspace(0, len(images) - 1, _SAMPLE_COUNT).astype(int)
    return [zlib.crc32(images.stored(name)) for name in images.ids.take(rows).to_pylist()]


def _listing(role: str, images: ImageSet, stored: pd.DataFrame | None) -> pd.DataFrame:
    """Each image's `checksum` now, and the one that was stored `before`."""
    ids = pd.Index(images.ids.to_pylist())
    before = pd.Series(pd.NA, ids, "Int64")
    if stored is not None:
        before = stored[stored["role"] == role].set_index("image")["checksum"].reindex(ids)
    budget = TRAINING_BYTES if role == TRAINED_ON else MEASURED_BYTES
    sample = ranks.on_every(lambda: ids_to_checksum(images, budget))
    rows = np.flatnonzero(before.isna() | ids.isin(sample))
    # The processes share the reading, so that none waits past its timeout for another.
    shares = np.array_split(rows, ranks.world_size())
    own = ranks.on_every(lambda: checksums(images, ids[shares[ranks.rank()]].tolist()))
    now = before.array.copy()
    now[rows] = np.concatenate(ranks.gather(own))
    return pd.DataFrame({"image": ids, "role": role, "checksum": now, "before": before.array})


def _is_damaged(images: ImageSet, name: str) -> bool:
    try:
        images.read(name)
    except DamagedImage:
        return True
    return False
