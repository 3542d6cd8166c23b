"""From an image set to batches: workers decode and crop, and the device makes pixels."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from lightning_freq.data.decode import DamagedImage
from lightning_freq.data.image_set import ImageSet
from lightning_freq.data.sources.arrays import ArrayReader
from lightning_freq.data.transforms import CenterCrop, Crop, PadCrop
from lightning_freq.distributed import signals

Key = int | tuple[int, int]
_REPLACEMENT_TRIES = 100


class Loaded(NamedTuple):
    """One image or, once collated, a batch of them."""

    pixels: Tensor
    """uint8 or, where the data is finer than that, float32 in [0, 1]."""
    labels: Any
    ids: Any
    damage: Any
    """Why the image could not be read, or "". Raised in a worker, it would gain a traceback."""
    band_draw: Any
    """A uniform draw that picks the image's random band."""


@dataclass(frozen=True)
class CroppedImages(Dataset[Loaded]):
    """Indexed by position, or by (epoch, position) for training."""

    images: ImageSet
    crop: Crop
    size: int
    seed: int = 0
    skip_damaged: bool = False

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, key: Key) -> Loaded:
        index, generator = self._index_and_generator(key)
        loaded = self._load(index, generator)
        if loaded.damage and self.skip_damaged and isinstance(key, tuple):
            # A training batch must stay full, so another image stands in.
            for other in generator.integers(len(self), size=_REPLACEMENT_TRIES):
                if not (stand_in := self._load(int(other), generator)).damage:
                    return stand_in._replace(damage=loaded.damage)
            raise DamagedImage(f"nearly every training image is damaged. {loaded.damage}")
        return loaded

    def __getitems__(self, keys: Sequence[Key]) -> list[Loaded]:
        """The same as one by one. Images in an array skip Pillow, which is most of the cost."""
        reader, crop = self.images.reader, self.crop
        is_whole = isinstance(crop, CenterCrop) and crop.crop_pct == 1
        is_in_memory = isinstance(reader, ArrayReader) and reader.holds_rgb(self.size)
        if not (is_in_memory and (is_whole or isinstance(crop, PadCrop))):
            return _of_one_type([self[key] for key in keys])
        indices, generators = zip(*map(self._index_and_generator, keys), strict=True)
        images = self.images.take(np.array(indices))
        ids = images.ids.to_pylist()
        levels = cast(ArrayReader, reader).rgb(ids)
        pixels = (
            crop.each(levels, generators) if isinstance(crop, PadCrop) else torch.tensor(levels)
        )
        rows = zip(pixels.contiguous(), images.labels.tolist(), ids, generators, strict=True)
        return [Loaded(image, label, name, "", rng.random()) for image, label, name, rng in rows]

    def _index_and_generator(self, key: Key) -> tuple[int, np.random.Generator]:
        epoch, index = key if isinstance(key, tuple) else (0, key)
        return index, np.random.default_rng((self.seed, epoch, index, 1))

    def _load(self, index: int, generator: np.random.Generator) -> Loaded:
        name, label = self.images.ids[index].as_py(), int(self.images.labels[index])
        try:
            pixels, damage = self.crop(self.images.read(name), generator), ""
        except DamagedImage as error:
            pixels, damage = torch.zeros(3, self.size, self.size, dtype=torch.uint8), str(error)
        return Loaded(pixels.contiguous(), label, name, damage, generator.random())


def _of_one_type(batch: list[Loaded]) -> list[Loaded]:
    """Stacking uint8 with floats would leave its levels on a scale of 255."""
    if len({one.pixels.dtype for one in batch}) < 2:
        return batch
    return [one._replace(pixels=to_pixels(one.pixels)) for one in batch]


def refuse_damage(damage: Sequence[str]) -> None:
    if found := next(filter(None, damage), None):
        raise DamagedImage(
            f"{found} Replace the file and repeat the command (or `lightning-freq resume FOLDER`), "
            "or add data.skip_damaged=true."
        )


def to_pixels(levels: Tensor) -> Tensor:
    """float32 in [0, 1], from uint8 or from floats that are pixels already."""
    return levels if levels.is_floating_point() else levels.float().div_(255)


def default_workers(processes: int, on_cpu: bool) -> int:
    """Loader workers for each of a node's `processes`."""
    share = _cores_of_a_process(processes)
    # On a CPU with few cores, a worker only stalls the threads of the model.
    return min(8, share // 4 if on_cpu else max(1, share - 1))


def _cores_of_a_process(processes: int) -> int:
    usable = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    # Where SLURM does not bind its tasks, the affinity mask holds other jobs' cores too.
    of_the_job = int(os.environ.get("SLURM_CPUS_ON_NODE", usable))
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 0))
    of_a_task = int(os.environ.get("SLURM_CPUS_PER_TASK", 0)) if tasks else 0
    if tasks > 1 and not TorchElasticEnvironment.detect():
        # Each process is a task of srun, and a bound task's mask is already its own share.
        is_bound = usable < of_the_job or "SLURM_CPUS_ON_NODE" not in os.environ
        return min(usable, of_a_task or (usable if is_bound else of_the_job // processes))
    return min(usable, of_a_task or of_the_job) // processes


def make_loader(dataset: Dataset[Any], workers: int, **options: Any) -> DataLoader[Any]:
    options = {"pin_memory": torch.cuda.is_available(), **options}
    return DataLoader(
        dataset,
        num_workers=workers,
        worker_init_fn=signals.ignore_in_worker,
        # Forked workers share the index; any other kind gets a copy of it.
        multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
        # Its own generator, so that making a loader leaves torch's global one alone.
        generator=torch.Generator(),
        **options,
    )
