"""The minimum-norm attack beside the thorough attack, foolbox's DDN, and AutoAttack.

python -m benchmarks.distances --models DIR --data DIR_OR_NPZ
"""

import argparse
import time
from pathlib import Path
from typing import Any

import foolbox
import torch
from torch import Tensor, nn

import lightning_freq as lf
from benchmarks.robustness import (
    BUDGETS,
    PUBLISHED,
    Counted,
    as_tensors,
    autoattack,
    load_images,
    load_model,
)
from lightning_freq.attacks.forward import predict
from lightning_freq.fp32 import disable_tf32
from lightning_freq.models.optimise import frozen_copy

PARTS = ("thorough", "ddn", "autoattack")
_DDN_STEPS, _CURVE_BUDGETS = 100, 10


def beside_thorough(
    model: nn.Module, images: Tensor, labels: Tensor, norm: str, usual_eps: float
) -> dict[str, Any]:
    """Robust accuracy in per cent at three budgets: from one attack's distances, and from three."""
    distance, row = lf.MinNormAttack("full", norm)(model, images, labels).distance, {}
    for eps in (usual_eps / 2, usual_eps, 2 * usual_eps):
        robust = lf.ThoroughAttack("full", eps, norm)(model, images, labels).robust
        shares = (distance > eps).float().mean(), robust.float().mean()
        row[f"{eps:.3g}"] = "{:.1%} against {:.1%}".format(*shares)
    return row


def beside_ddn(model: nn.Module, images: Tensor, labels: Tensor) -> dict[str, Any]:
    ours, theirs = Counted(model).eval(), Counted(model).eval()
    distance = lf.MinNormAttack("full", "l2")(ours, images, labels).distance
    wrapped = foolbox.PyTorchModel(theirs, (0, 1), images.device)
    found, _, fooled = foolbox.attacks.DDNAttack(steps=_DDN_STEPS)(
        wrapped, images, labels, epsilons=None
    )
    other = (found - images).flatten(1).norm(dim=1).where(fooled, torch.inf)
    return {
        "median, ours over DDN's": round(float(distance.median() / other.median()), 3),
        "gradients, if right when clean": round(ours.backwards / int((distance > 0).sum()), 1),
        "DDN's": round(theirs.backwards / len(images), 1),
        "fooled by DDN alone": int((fooled & distance.isinf()).sum()),
    }


def beside_autoattack(
    model: nn.Module, images: Tensor, labels: Tensor, usual_eps: float
) -> dict[str, Any]:
    """An L∞ curve of ten budgets. At each, AutoAttack sees only the images that still stand."""
    start = time.perf_counter()
    distance = lf.MinNormAttack("full", "linf")(model, images, labels).distance
    middle, excess = time.perf_counter(), []
    standing = predict(model, images).argmax(1) == labels
    for step in range(1, _CURVE_BUDGETS + 1):
        eps, rows = step * usual_eps / 2, standing.nonzero()[:, 0]
        if len(rows):
            attacked = autoattack(model, images[rows], labels[rows], "linf", eps)
            standing[rows] = predict(model, attacked).argmax(1) == labels[rows]
        excess.append(int((distance > eps).sum() - standing.sum()))
    ours, theirs = middle - start, time.perf_counter() - middle
    return {
        "seconds": f"{ours:.2f} against {theirs:.0f}",
        "speed-up": round(theirs / ours),
        "more images standing, at each budget": excess,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.distances", description=__doc__)
    add = parser.add_argument
    add("--models", type=Path, required=True, help="the published weights, and their nets.py")
    add("--data", type=Path, required=True, help="CIFAR-10: class folders, or images and labels")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    add("--images", type=int, default=500)
    add("--curve-images", type=int, default=40, help="for AutoAttack, on resnet2b")
    add("--model", nargs="+", choices=PUBLISHED, default=list(PUBLISHED))
    add("--only", nargs="+", choices=PARTS, default=PARTS)
    given = parser.parse_args()
    pixels, classes = load_images(given.data.expanduser())
    images, labels = as_tensors(pixels[: given.images], classes[: given.images], given.device)
    print("The stages of min_norm were set on resnet2b and resnet20, and on linear models.")
    with disable_tf32():
        for name in given.model:
            model = frozen_copy(load_model(name, given.models.expanduser()).to(given.device))
            for norm, eps in BUDGETS[name].items() if "thorough" in given.only else ():
                print(name, norm, beside_thorough(model, images, labels, norm, eps), flush=True)
            if "ddn" in given.only:
                print(name, beside_ddn(model, images, labels), flush=True)
            if "autoattack" in given.only and name == "resnet2b":
                few = images[: given.curve_images], labels[: given.curve_images]
                print(name, beside_autoattack(model, *few, BUDGETS[name]["linf"]), flush=True)


if __name__ == "__main__":
    main()
