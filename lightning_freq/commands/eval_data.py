"""The images that a model is measured on: where they are, and which of them it was trained on."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch

from lightning_freq.commands.stored_settings import from_manifest
from lightning_freq.config import Config, build
from lightning_freq.data.checks import imagenet_training_images
from lightning_freq.data.classes import readable
from lightning_freq.data.config import DataConfig
from lightning_freq.data.head import is_imagenet, label_with_outputs
from lightning_freq.data.image_set import ImageSet, checksums
from lightning_freq.data.sources.opening import data_name, evaluation_images, training_images
from lightning_freq.data.transforms import CenterCrop, evaluation_crop
from lightning_freq.distributed import ranks
from lightning_freq.errors import InputError, ask, capture_warnings, quoted, warn
from lightning_freq.models.classifier import Classifier, ModelSpec
from lightning_freq.store.checkpoints import VERSION_KEY, Checkpoint, read_torch_file
from lightning_freq.store.files import DamagedFile
from lightning_freq.store.identity import HELD_OUT, TRAINED_ON, read_images
from lightning_freq.store.records import RecordInfo
from lightning_freq.store.run_folder import RunFolder

_SOURCE = ("path", "builtin", "labels", "file_column", "label_column")
_OF_ITS_DATA = ("train_split", "val_split", "first_label", "bit_depth", "alpha", "quantise")
_OF_ANY_DATA = ("augmentation", "crop_pct", "seed", "subsets")
_OF_A_LONE_CHECKPOINT = ("bit_depth", "alpha", "quantise", "augmentation", "crop_pct")
_DATA_SETTINGS = ("data.", "seed", "train.limit")
_KEEP = "eval.training_images=keep"


def _no_checksums() -> np.ndarray:
    return np.empty(0, np.int64)


@dataclass(frozen=True)
class Seen:
    """The images that went into some weights, by their checksums. A run's checkpoints carry it."""

    training: np.ndarray = field(default_factory=_no_checksums)
    validation: np.ndarray = field(default_factory=_no_checksums)
    imagenet: bool = False
    """Whether they began as published weights, which are trained on ImageNet."""

    @classmethod
    def of_list(cls, listed: pd.DataFrame, *, imagenet: bool) -> Self:
        known = listed.dropna()
        sums, is_training = known["checksum"].to_numpy("int64"), known["role"] == TRAINED_ON
        return cls(sums[is_training], sums[~is_training], imagenet)

    @classmethod
    def of_checkpoint(cls, checkpoint: Checkpoint) -> Self | None:
        if not (stored := checkpoint.get("seen")):
            return None
        return cls(stored["training"].numpy(), stored["validation"].numpy(), stored["imagenet"])

    def for_checkpoint(self) -> dict[str, Any]:
        sums = {name: torch.tensor(getattr(self, name)) for name in ("training", "validation")}
        return {**sums, "imagenet": self.imagenet}

    def after(self, earlier: "Seen") -> Self:
        """With the images of the weights that this training started from."""
        training = np.union1d(self.training, earlier.training)
        return replace(self, training=training, imagenet=self.imagenet or earlier.imagenet)

    def count_in(
        self, images: ImageSet, sums: np.ndarray, rule: str, info: RecordInfo
    ) -> tuple[np.ndarray, RecordInfo]:
        """Which images `eval.training_images` leaves out, and `info` with their count.

        `sums` are the images' checksums.
        """
        is_seen = np.isin(sums, self.training)
        if self.imagenet:
            try:
                is_seen |= imagenet_training_images(images)
            except InputError:
                if rule == "drop":
                    raise
        count = int(is_seen.sum())
        if rule != "drop":
            return np.zeros_like(is_seen), replace(info, training_images_kept=count)
        if is_seen.all():
            raise ask(
                f"the model was trained on all {count:,} of these images, so none is left to test "
                "it on. Other images can be given as data.path.",
                {_KEEP: "measure these all the same"},
            )
        if count:
            ranks.say(f"Left out as training images: {count:,} of {len(images):,}.")
        left_out = info.training_images_left_out + count
        return is_seen, replace(info, training_images_left_out=left_out)


class EvaluationData(NamedTuple):
    config: Config
    """The settings, with the data that the images came from."""
    images: ImageSet
    """In the order of their subsets, and labelled with the model's outputs."""
    info: RecordInfo


def evaluation_data(config: Config, classifier: Classifier) -> EvaluationData:
    """With no data given, a run is evaluated on its own validation images."""
    spec, training, rule = classifier.spec, Training.of(classifier), config.eval.training_images
    data = training.inherited_by(config.data)
    images = everything = evaluation_images(data, spec.size)
    held_out = None if images.is_validation else training.held_out_of(images, data)
    if config.data.path is None and data.path is not None:
        training.check_unchanged(held_out or images)
    info = RecordInfo(model=spec.name, data=data_name(data), synthetic=data.is_demo)
    if held_out is not None and rule != "keep":
        images = held_out
        info = replace(info, training_images_left_out=training.count_of(everything, held_out))
        ranks.say(f"Of these, only the {len(images):,} that the training held out are measured.")
    is_set_apart = images.is_validation or held_out is not None
    seen = training.seen(must_be_whole=rule == "drop" and not is_set_apart)
    if not training.checkpoint:
        # Other weights with ImageNet's classes were trained on it, whatever file they came in.
        outputs = label_with_outputs(images, spec.classes, spec.outputs, data).classes
        seen = replace(seen, imagenet=seen.imagenet or is_imagenet(outputs))
    sums = np.zeros(len(images), np.int64)
    if len(seen.training):
        sums = checksums(images, images.ids.to_pylist())
    is_left_out, info = seen.count_in(images, sums, rule, info)
    if training.checkpoint.get("is_best"):
        chose = np.isin(sums[~is_left_out], seen.validation).sum()
        is_unlisted = not len(seen.validation) and is_set_apart and training.is_its_data(data)
        info = replace(info, chose_checkpoint=len(images) if is_unlisted else int(chose))
    images = images.take(np.flatnonzero(~is_left_out)).subset(data.seed)
    images = label_with_outputs(images, spec.classes, spec.outputs, data)
    pixels = describe_pixels(data, images, evaluation_crop(data, images, CenterCrop.of(spec)))
    info = replace(info, classes=readable(images.classes), pixels=pixels)
    return EvaluationData(replace(config, data=data), images, info)


def describe_pixels(data: DataConfig, images: ImageSet, crop: CenterCrop) -> dict[str, str]:
    """What decides the pixels that a file becomes, for `RecordInfo.pixels`."""
    resizing = f"{crop.interpolation}, crop {crop.crop_pct:.4g}"
    if crop.crop_pct == 1 and set(images.survey.sizes) == {(crop.size, crop.size)}:
        resizing = "none"
    elif crop.squash:
        resizing += ", squashed"
    depth = str(data.bit_depth or 16)
    return {"resizing": resizing, "bit depth": depth, "alpha": data.alpha or "drop"}


@dataclass(frozen=True)
class Training:
    """What is known of a classifier's training, from its checkpoint and the run around that."""

    spec: ModelSpec
    imagenet: bool
    checkpoint: Checkpoint = field(default_factory=dict)
    folder: RunFolder | None = None
    config: Config | None = None
    """The run's settings. Not from config.yaml, which a user may edit to launch another run."""
    listed: pd.DataFrame | None = None

    @classmethod
    def of(cls, classifier: Classifier, source: Path | None = None) -> Self:
        """`source` is the file of its weights, if the classifier does not know that itself."""
        spec, source, checkpoint = classifier.spec, source or classifier.source, None
        # Only our own checkpoints say how their images were read.
        if source is not None and spec.reading:
            with suppress(DamagedFile, FileNotFoundError):
                checkpoint = read_torch_file(source)
        if source is None or not isinstance(checkpoint, dict) or VERSION_KEY not in checkpoint:
            return cls(spec, classifier.trained_on_imagenet)
        imagenet = checkpoint.get("config", {}).get("model", {}).get("pretrained", False)
        folder = RunFolder.containing(source)
        if (
            not folder
            or folder.command != "train"
            or folder.id != checkpoint.get("run_id", folder.id)
        ):
            return cls(spec, imagenet, checkpoint)
        needed = [s for s in from_manifest(folder) if s.key.startswith(_DATA_SETTINGS)]
        return cls(spec, imagenet, checkpoint, folder, build(needed), read_images(folder.images))

    def inherited_by(self, given: DataConfig) -> DataConfig:
        """A run's model gets the run's crop, and its data is read as the run read it."""
        if self.config is None:
            reading = self.spec.reading
            return given.with_defaults(
                {k: reading[k] for k in _OF_A_LONE_CHECKPOINT if k in reading}
            )
        own = self.config.data
        if given.path is None and given.builtin is None:
            given = given.with_defaults({key: getattr(own, key) for key in _SOURCE})
            if own.path is not None and not Path(own.path).expanduser().exists():
                raise InputError(
                    f"the run was trained from {own.path}, which is not there now. "
                    "Give its new place, or other images, as data.path."
                )
        keys = _OF_ANY_DATA + _OF_ITS_DATA if self.is_its_data(given) else _OF_ANY_DATA
        return given.with_defaults({key: getattr(own, key) for key in keys})

    def is_its_data(self, data: DataConfig) -> bool:
        """Whether this is the place that the run names, or its folder of files, moved or copied."""
        if self.config is not None and _place(data) == _place(self.config.data):
            return True
        names = self._rows(TRAINED_ON, wanted=False)["image"].head(20)
        return any(Path(data.path, name).expanduser().is_file() for name in names if data.path)

    def check_unchanged(self, images: ImageSet) -> None:
        """Refuse images that were found by the run's own path, and are not the ones that it had."""
        stored, ids = self._rows(TRAINED_ON, wanted=False).dropna(), images.ids.to_pylist()
        present = stored[stored["image"].isin(ids)]
        is_same = (checksums(images, present["image"].tolist()) == present["checksum"]).all()
        if self.listed is None:
            is_same = not images.is_validation or images.fingerprint() == self._fingerprint()
        elif not (stored["role"] == HELD_OUT).any():
            is_same &= len(present) == len(stored) and _counts(self._fingerprint(), len(ids))
        if not is_same and self.config is not None:
            place = self.config.data.path
            raise InputError(
                f"{place} no longer holds the images that the run was validated on. Give their "
                f"new place as data.path. To measure what is there now, give data.path={place}."
            )

    def held_out_of(self, images: ImageSet, data: DataConfig) -> ImageSet | None:
        """The images that the training held out, if it drew them from these."""
        if self.listed is None:
            if drawn := self._redrawn(images):
                return drawn
            # The records name the images that were measured, and so some that were held out.
            names = sorted(self.folder.measured_images()) if self.folder else []
        else:
            names = self._rows(HELD_OUT)["image"].tolist()
        is_own = self.config is not None and _place(data) == _place(self.config.data)
        kept = images.take(np.flatnonzero(pd.Index(images.ids.to_pylist()).isin(names)))
        if not names or (not is_own and len(kept) <= len(names) / 2):
            return None
        if not len(kept):
            raise InputError(
                f"none of the images that the run held out is in {data.path} now, such as "
                f"{quoted(names, 2)}. Restore them, or give other images as data.path."
            )
        if missing := sorted(set(names) - set(kept.ids.to_pylist())):
            warn(
                f"{len(missing):,} of the {len(names):,} images that the run held out are gone or "
                f"renamed, and are left out: {quoted(missing)}."
            )
        return kept

    def count_of(self, images: ImageSet, held_out: ImageSet) -> int:
        """How many of the images that were not held out are training images, by their names."""
        if not self._is_list_whole():
            return len(images) - len(held_out)
        return int(self._rows(TRAINED_ON)["image"].isin(images.ids.to_pylist()).sum())

    def seen(self, *, must_be_whole: bool = False) -> Seen:
        """With `must_be_whole`, training images that were not all recorded are read again."""
        if seen := Seen.of_checkpoint(self.checkpoint):
            return seen
        seen = Seen(imagenet=self.imagenet)
        if self.listed is not None:
            seen = Seen.of_list(self.listed, imagenet=self.imagenet)
        is_from_a_run = "config" in self.checkpoint or self.spec.held_out is not None
        if not (must_be_whole and is_from_a_run) or self._is_list_whole():
            return seen
        if (images := self._training_images()) is None:
            raise ask(
                "the model does not record which images it was trained on, and they are no longer "
                "where its run had them, so some may be among these. Data with a validation "
                "split needs no such record.",
                {_KEEP: "measure all these images"},
            )
        return replace(seen, training=checksums(images, images.ids.to_pylist()))

    def _training_images(self) -> ImageSet | None:
        if (config := self.config) is None:
            return None
        with suppress(InputError), capture_warnings():
            images, _ = training_images(config.data, self.spec.size, config.data.seed)
            if config.train.limit is not None:
                images = images.subset(config.seed, config.train.limit)
            if images.fingerprint() == self._fingerprint("training data"):
                return images
        return None

    def _redrawn(self, images: ImageSet) -> ImageSet | None:
        """The seed gives the split again, while the files are the same."""
        reading, fingerprint = self.spec.reading, self.spec.held_out or self._fingerprint()
        if not fingerprint or np.bincount(images.labels).min() < 2:
            return None
        _, drawn = images.split(reading["val_fraction"], reading["seed"])
        return drawn if drawn.fingerprint() == fingerprint else None

    def _rows(self, role: str, *, wanted: bool = True) -> pd.DataFrame:
        if self.listed is None:
            return pd.DataFrame(columns=["image", "role", "checksum"])
        return self.listed[(self.listed["role"] == role) == wanted]

    def _is_list_whole(self) -> bool:
        return _counts(self._fingerprint("training data"), len(self._rows(TRAINED_ON)))

    def _fingerprint(self, key: str = "validation data") -> str:
        return str(self.folder.read_manifest()["identity"][key]) if self.folder else ""


def _counts(fingerprint: str, images: int) -> bool:
    return fingerprint.startswith(f"{images:,} images")


def _place(data: DataConfig) -> Path | str | None:
    return Path(data.path).expanduser().resolve() if data.path else data.builtin
