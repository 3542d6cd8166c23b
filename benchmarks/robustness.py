"""The thorough attack beside AutoAttack's standard set, on the same images and the same model.

python -m benchmarks.robustness --models DIR --data DIR_OR_NPZ --device cuda --images 1000
"""

import argparse
import multiprocessing
import runpy
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import torch
from pyautoattack import AutoAttack
from torch import Tensor, nn
from torchvision.datasets import ImageFolder

import lightning_freq as lf
from lightning_freq.attacks.forward import predict
from lightning_freq.fp32 import disable_tf32
from lightning_freq.models.classifier import Classifier, ModelSpec
from lightning_freq.models.optimise import frozen_copy
from lightning_freq.report.terminal import print_table

PUBLISHED = {
    "resnet2b": ("adv-resnet2b.pth", (0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)),
    "resnet20": ("resnet20-12fca82f.th", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
}
BUDGETS = {
    "resnet2b": {"linf": 2 / 255, "l2": 0.25},
    "resnet20": {"linf": 0.5 / 255, "l2": 0.1},
    "trained": {"linf": 4 / 255, "l2": 0.5},
}
# AutoAttack spends over 8,000 passes on each image that it cannot fool.
IMAGES_ON_A_CPU = {"resnet2b": 500, "resnet20": 80, "trained": 250}
IMAGES_ON_A_GPU = 1000
RECIPE = (
    *("model.name=sprintnet_16", "data.val_fraction=0.02", "eval.bands=full"),
    *("train.adversarial.method=fpgd", "train.adversarial.eps=4/255"),
    *("attack.method=none", "wandb.mode=disabled"),
)


def thorough(model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: float) -> Tensor:
    return lf.ThoroughAttack("full", eps, norm)(model, images, labels).images


def autoattack(model: nn.Module, images: Tensor, labels: Tensor, norm: str, eps: float) -> Tensor:
    """Croce and Hein's code, as the package pyautoattack ships it."""
    attack = AutoAttack(model, norm=norm.capitalize(), eps=eps, seed=0, device=images.device)
    return attack.run_standard_evaluation(images, labels, batch_size=len(images))[0]


class Counted(nn.Module):
    """Counts the images that pass through a model, in each direction."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.forwards, self.backwards = model, 0, 0

    def forward(self, pixels: Tensor) -> Tensor:
        self.forwards += len(pixels)
        logits = self.model(pixels)
        if logits.requires_grad:
            logits.register_hook(self._count_backward)
        return logits

    def _count_backward(self, gradient: Tensor) -> None:
        self.backwards += len(gradient)


@dataclass(frozen=True)
class Match:
    model: str
    folder: Path
    """Holds the published weights and `nets.py` or, for the trained model, is its run."""
    norm: str
    pixels: np.ndarray
    labels: np.ndarray
    device: str

    def play(self) -> dict[str, Any]:
        """Both contenders in turn, in exact fp32. Each image's result is checked here."""
        model = frozen_copy(load_model(self.model, self.folder).to(self.device))
        images, labels = as_tensors(self.pixels, self.labels, self.device)
        eps = BUDGETS[self.model][self.norm]
        row: dict[str, Any] = {"model": self.model, "norm": self.norm, "eps": round(eps, 5)}
        row["images"] = len(images)
        robust, seconds = {}, {}
        with disable_tf32():
            # The first passes of a process load its kernels, which is neither side's work.
            lf.APGD(eps=eps, steps=2, norm=self.norm)(model, images, labels)
            right = predict(model, images).argmax(1) == labels
            row["clean %"] = _percent(right)
            for side, contender in (("ours", thorough), ("theirs", autoattack)):
                counted, start = Counted(model).eval(), time.perf_counter()
                attacked = contender(counted, images, labels, self.norm, eps).detach()
                robust[side] = (right & (predict(model, attacked).argmax(1) == labels)).cpu()
                seconds[side] = time.perf_counter() - start
                _check_allowed(side, images, attacked, self.norm, eps)
                row[f"{side} %"], row[f"{side} s"] = _percent(robust[side]), round(seconds[side], 2)
                passes = (round(n / len(images)) for n in (counted.forwards, counted.backwards))
                row[f"{side} forward+backward"] = "+".join(map(str, passes))
        return row | {
            "fooled by ours alone": int((robust["theirs"] & ~robust["ours"]).sum()),
            "by theirs alone": int((robust["ours"] & ~robust["theirs"]).sum()),
            "speed-up": round(seconds["theirs"] / seconds["ours"], 1),
        }


def _percent(flags: Tensor) -> float:
    return round(100 * flags.float().mean().item(), 2)


def _check_allowed(side: str, images: Tensor, attacked: Tensor, norm: str, eps: float) -> None:
    size = (attacked - images).flatten(1).norm(p=2 if norm == "l2" else torch.inf, dim=1).max()
    if size > 1.001 * eps or attacked.min() < -1e-6 or attacked.max() > 1 + 1e-6:
        raise RuntimeError(f"{side} left the budget or the pixel range: {size:.6g} for {eps:.6g}")


def load_model(name: str, folder: Path) -> Classifier:
    if name not in PUBLISHED:
        return lf.load_classifier(folder)
    file, mean, std = PUBLISHED[name]
    network = runpy.run_path(str(folder / "nets.py"))[name]()
    weights = torch.load(folder / file, map_location="cpu", weights_only=True)["state_dict"]
    network.load_state_dict({key.removeprefix("module."): value for key, value in weights.items()})
    return Classifier(network, ModelSpec(name, 10, None, 32, mean, std, 1.0, "bilinear"))


def load_images(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """N×32×32×3 bytes and their labels, in a fixed random order."""
    if path.is_dir():
        folder = ImageFolder(path)
        pixels, labels = np.stack([image for image, _ in folder]), np.array(folder.targets)
    else:
        with np.load(path) as arrays:
            pixels, labels = arrays["images"], arrays["labels"]
    order = np.random.default_rng(0).permutation(len(labels))
    return pixels[order], labels[order]


def as_tensors(pixels: np.ndarray, labels: np.ndarray, device: str) -> tuple[Tensor, Tensor]:
    images = torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous()
    return images.to(device) / 255, torch.from_numpy(labels).long().to(device)


def train_on(pixels: np.ndarray, labels: np.ndarray, scratch: Path, *settings: str) -> Path:
    np.savez(scratch / "images.npz", images=pixels, labels=labels)
    places = f"data.path={scratch / 'images.npz'}", f"out={scratch / 'run'}"
    lf.train(lf.load_config(*RECIPE, *places, *settings, files=["cifar10"]))
    return scratch / "run"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.robustness", description=__doc__)
    add = parser.add_argument
    add("--models", type=Path, required=True, help="the published weights, and their nets.py")
    add("--data", type=Path, required=True, help="CIFAR-10: class folders, or images and labels")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--images", type=int, help="how many to attack. By default 1,000, and fewer on a CPU")
    add("--model", nargs="+", choices=BUDGETS, default=list(BUDGETS))
    add("--norm", nargs="+", choices=["linf", "l2"], default=["linf", "l2"])
    add("--run", type=Path, help="a run folder. By default the images left over train a model")
    add("--epochs", type=int, default=6, help="of that training")
    add("--jobs", type=int, default=1, help="rows to measure at once, which then share the device")
    return parser.parse_args()


def main() -> int:
    """Fails if AutoAttack fools an image that the thorough attack does not."""
    given = parse_arguments()
    pixels, labels = load_images(given.data.expanduser())
    count = given.images or (None if given.device == "cpu" else IMAGES_ON_A_GPU)
    rest = slice(count or IMAGES_ON_A_GPU, None)
    context, rows = multiprocessing.get_context("spawn"), []
    with TemporaryDirectory() as scratch, ProcessPoolExecutor(given.jobs, context) as pool:
        folders = dict.fromkeys(PUBLISHED, given.models.expanduser()) | {"trained": given.run}
        if "trained" in given.model and given.run is None:
            settings = f"train.epochs={given.epochs}", f"trainer.accelerator={given.device}"
            folders["trained"] = train_on(pixels[rest], labels[rest], Path(scratch), *settings)
        matches = []
        for model, norm in product(given.model, given.norm):
            first = slice(count or IMAGES_ON_A_CPU[model])
            common = pixels[first], labels[first], given.device
            matches.append(Match(model, folders[model], norm, *common))
        for done in as_completed([pool.submit(match.play) for match in matches]):
            rows.append(done.result())
            print(rows[-1], flush=True)
    table = pd.DataFrame(rows).sort_values(["model", "norm"])
    print(f"On {given.device}, with {given.jobs} at once. Passes are means over all images.")
    print("The stages of thorough were set on resnet2b, and on no other model.")
    print_table(table.astype(str))
    return int(table["by theirs alone"].any())


if __name__ == "__main__":
    raise SystemExit(main())
