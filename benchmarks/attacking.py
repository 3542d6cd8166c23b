"""Robust accuracy under PGD. An answer says, for each image, whether it withstood the attack."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import default_collate
from torchvision import transforms

from benchmarks.baselines import CHUNK, NORMALISE, tuned_model, usual_model, validation_images
from benchmarks.contest import EXPERT, OURS, USUAL, Race, Setup, Work
from lightning_freq import FPGD, Attack, StrictPGD
from lightning_freq.fp32 import disable_tf32

EPS, STEPS = 1 / 255, 10
_TUNING = "model tuning"

Method = Callable[[nn.Module, Tensor, Tensor], Tensor]


def attacks(setup: Setup) -> Iterator[Race]:
    methods = {
        _TUNING: _plain_pgd,
        "dropping images wrong when clean": partial(_plain_pgd, drop_until=1),
        "early stopping": partial(_plain_pgd, drop_until=STEPS),
    }
    if not setup.on_gpu:
        methods["chunking"] = _chunked_pgd
    methods[OURS] = partial(_ours, FPGD("full", EPS, STEPS), True)
    contenders = {USUAL: partial(_attacking, _torchattacks, _normalising_model)}
    contenders |= {name: partial(_attacking, way, tuned_model) for name, way in methods.items()}
    work = f"Robust accuracy of ResNet-18 on {_count(setup)} images, ε = 1/255, {STEPS} steps"
    yield Race(work, contenders, _agree, 2, _caveat(setup), _TUNING)


def strict(setup: Setup) -> Iterator[Race]:
    contenders = {
        name: partial(_attacking, partial(_ours, kind("bp30-45", EPS, STEPS), False), tuned_model)
        for name, kind in ((EXPERT, FPGD), (OURS, StrictPGD))
    }
    work = f"The strict attack on bp30-45, ResNet-18, {_count(setup)} images"
    yield Race(work, contenders, None, 1 / 1.4, "Our own F-PGD stands in for the expert.")


def _count(setup: Setup) -> int:
    return setup.batch(cpu=16)


def _caveat(setup: Setup) -> str:
    if not setup.weights:
        return "Random weights, so the gain from stopping early means nothing: give --weights."
    if not setup.is_real:
        return "Generated images, so the gain from stopping early means nothing: give --data."
    return ""


def _agree(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """Rounding may flip a gradient's sign, and with it an image on the boundary."""
    return bool((ours != theirs).sum() <= max(1, len(ours) // 50))


def _attacking(method: Method, make_model: Callable[[Setup], nn.Module], setup: Setup) -> Work:
    model = make_model(setup)
    batch = default_collate(
        list(validation_images(setup.data, _count(setup), transforms.ToTensor()))
    )
    images, labels = (part.to(setup.device) for part in batch)
    with torch.no_grad(), disable_tf32():
        predictions = torch.cat([model(part).argmax(1) for part in images.split(CHUNK)])
    if not (setup.weights and setup.is_real):
        labels = predictions

    @disable_tf32()
    def work() -> np.ndarray:
        return method(model, images, labels).cpu().numpy()

    if setup.on_gpu:
        work()  # cuDNN plans its kernels for each batch size on first use.
    return work


def _normalising_model(setup: Setup) -> nn.Module:
    return nn.Sequential(NORMALISE, usual_model(setup)).eval()


def _ours(attack: Attack, stop: bool, model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    """As `eval` runs it on each batch, having checked the model once."""
    return attack.run(model, images, labels, stop_when_fooled=stop).robust


def _torchattacks(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    import torchattacks  # Here, so that without it the other contenders still run.

    attacked = torchattacks.PGD(model, EPS, EPS / STEPS, STEPS, random_start=False)(images, labels)
    with torch.no_grad():
        return model(attacked).argmax(1) == labels


def _plain_pgd(model: nn.Module, images: Tensor, labels: Tensor, drop_until: int = 0) -> Tensor:
    """Images that are found wrong in one of the first `drop_until` passes leave the batch."""
    robust = torch.zeros_like(labels, dtype=torch.bool)
    rows = torch.arange(len(labels), device=labels.device)
    x, lower, upper = images, (images - EPS).clamp_(min=0), (images + EPS).clamp_(max=1)
    for step in range(STEPS):
        x = x.detach().requires_grad_()
        logits = model(x)
        (gradient,) = torch.autograd.grad(F.cross_entropy(logits, labels, reduction="sum"), x)
        x = x.detach().add(gradient.sign_(), alpha=EPS / STEPS).clamp_(lower, upper)
        if step < drop_until:
            right = (logits.argmax(1) == labels).nonzero()[:, 0]
            if not len(right):
                return robust
            x, lower, upper, labels, rows = (t[right] for t in (x, lower, upper, labels, rows))
    with torch.no_grad():
        robust[rows] = model(x).argmax(1) == labels
    return robust


def _chunked_pgd(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    chunks = zip(images.split(CHUNK), labels.split(CHUNK), strict=True)
    return torch.cat([_plain_pgd(model, *chunk, drop_until=STEPS) for chunk in chunks])
