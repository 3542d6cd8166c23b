"""The benchmarks by name, their options, and the loop that runs them."""

import argparse
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import timm
import torch

from benchmarks import attacking, filtering, loading, sweeping, training
from benchmarks.baselines import RESNET
from benchmarks.contest import Setup, contest, describe_error
from benchmarks.rows import Row
from lightning_freq.data.classes import imagenet_classes
from lightning_freq.data.sources.demo import DemoSource

PARTS = {
    "filter": filtering.filters,
    "attacks": attacking.attacks,
    "strict": attacking.strict,
    "sweep": sweeping.sweep,
    "training": training.training,
    "step": training.step,
    "augmentations": training.augmentations,
    "loading": loading.loading,
}
_USUAL_PARTS = {
    "cpu": ["filter", "attacks", "sweep", "training", "augmentations", "loading"],
    "cuda": ["filter", "attacks", "sweep", "step", "augmentations"],
}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", nargs="+", choices=PARTS)
    parser.add_argument("--data", type=_path, help="500 or more images in WordNet-id class folders")
    parser.add_argument("--weights", type=_path, help=f"a state dict of {RESNET}, in any precision")
    parser.add_argument("--rounds", type=_positive, help="by default 2 on a CPU and 3 on a GPU")
    parser.add_argument("--quick", action="store_true", help="only check that the rows run")


def measure(given: argparse.Namespace, device: str) -> Iterator[Row]:
    if device == "cpu":
        # Loaders would otherwise start CUDA to pin their batches, which counts as memory.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    parts = given.only or _USUAL_PARTS[device]
    with TemporaryDirectory() as scratch:
        weights = given.weights
        if given.data and not weights and {"attacks", "strict", "sweep"} & set(parts):
            weights = _published_weights(Path(scratch, "weights.pt"))
        data = given.data or _write_generated(Path(scratch, "images"))
        rounds = given.rounds or (1 if given.quick else 2 if device == "cpu" else 3)
        setup = Setup(data, given.data is not None, weights, device, rounds, given.quick)
        for race in (race for part in parts for race in PARTS[part](setup)):
            start = time.monotonic()
            row = Row(race, contest(setup, race.contenders))
            cells = " | ".join(row.cells().values())
            print(f"Took {time.monotonic() - start:.0f} s: {cells}", file=sys.stderr, flush=True)
            yield row


def _published_weights(path: Path) -> Path | None:
    try:
        torch.save(timm.create_model(RESNET, pretrained=True).state_dict(), path)
    except Exception as error:
        print(f"No weights for {RESNET}. {describe_error(error)}", file=sys.stderr)
        return None
    return path


def _write_generated(root: Path) -> Path:
    """500 JPEG files of ImageNet's usual size: 50 views of one picture for each of 10 classes."""
    for label, name in enumerate(imagenet_classes()[:10]):
        (root / name).mkdir(parents=True)
        picture = DemoSource(600).read(f"train/{label}")
        for view in range(50):
            left, top = 2 * view, 4 * view
            cropped = picture.crop((left, top, left + 500, top + 375))
            cropped.save(root / name / f"{view}.jpg", quality=92)
    return root


def _path(text: str) -> Path:
    if not (path := Path(text).expanduser()).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return path.resolve()


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text}: expected 1 or more")
    return int(text)
