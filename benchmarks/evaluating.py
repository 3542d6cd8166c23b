"""Attacks and sweeps. Ours run as `eval` runs them: on a frozen copy, keeping freed memory."""

from collections.abc import Iterator
from functools import partial

import foolbox
import numpy as np
import pyarrow as pa
import timm
import torch
import torchattacks
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset

from benchmarks.contest import Row, Setup, Work, contest
from benchmarks.usual import NORMALISE, usual_filter, validation_folder
from lightning_freq import FPGD, StrictPGD
from lightning_freq.attacks import Attack
from lightning_freq.data.config import DataConfig
from lightning_freq.data.evaluation_images import EvaluationImages
from lightning_freq.data.loading import CroppedImages, default_workers
from lightning_freq.data.sources import evaluation_images
from lightning_freq.evaluation.conditions import Condition
from lightning_freq.evaluation.evaluator import Evaluator
from lightning_freq.models.backbones import create_backbone, describe
from lightning_freq.models.classifier import Classifier
from lightning_freq.models.freezing import frozen_copy
from lightning_freq.runs.eval_model import crop_for
from lightning_freq.spectral import parse_bands
from lightning_freq.training.hardware import keep_freed_memory

RESNET, MOBILENET = "resnet18.a1_in1k", "mobilenetv1_100"
EPS, STEPS, IMAGES = 1 / 255, 10, 24
SWEEP = parse_bands("lp10:80:10,hp10:80:10")


def attacks(setup: Setup) -> Iterator[Row]:
    for name, title in ((RESNET, "ResNet-18"), (MOBILENET, "MobileNetV1")):
        contenders = {
            "every step": partial(_our_attack, name, FPGD("full", EPS, STEPS), False),
            "torchattacks": partial(_torchattacks, name),
            "foolbox": partial(_foolbox, name),
        }
        if name == RESNET:
            contenders["robust accuracy"] = partial(
                _our_attack, name, FPGD("full", EPS, STEPS), True
            )
        contenders["strict"] = partial(_our_attack, name, StrictPGD("bp30-45", EPS, STEPS), False)
        contenders["fpgd"] = partial(_our_attack, name, FPGD("bp30-45", EPS, STEPS), False)
        found = contest(setup, contenders)
        peer = min(("torchattacks", "foolbox"), key=lambda key: np.median(found[key].seconds))
        for work, target in (("robust accuracy", 4), ("every step", 1.5)):
            if work in found:
                agree = (found[work].answer != found[peer].answer).sum() <= setup.scale
                yield Row(
                    f"PGD, {work}, {title}", peer, target, found[work], found[peer], bool(agree)
                )
        yield Row(
            f"strict attack, {title}", "our F-PGD", 1 / 1.4, found["strict"], found["fpgd"], None
        )


def sweep(setup: Setup) -> Iterator[Row]:
    ours, theirs = contest(setup, {"ours": _our_sweep, "theirs": _timm_sweep}).values()
    agree = (ours.answer == theirs.answer).mean() > 0.97
    yield Row(f"sweep of {len(SWEEP)} bands", "timm's loop", 2, ours, theirs, bool(agree))


def _their_model(name: str, setup: Setup) -> nn.Module:
    torch.manual_seed(0)
    model = timm.create_model(name, pretrained=setup.pretrained and name == RESNET)
    return model.to(setup.device).eval()


def _our_model(name: str, setup: Setup) -> Classifier:
    keep_freed_memory()
    backbone = create_backbone(name)
    backbone.load_state_dict(_their_model(name, setup).state_dict())
    return frozen_copy(Classifier(backbone, describe(RESNET, backbone)).to(setup.device))


def _rows(total: int, setup: Setup) -> list[int]:
    return np.linspace(0, total - 1, min(total, IMAGES * setup.scale)).astype(int).tolist()


def _batch(name: str, setup: Setup) -> tuple[Tensor, Tensor]:
    """Pixels with their true labels or, for random weights, with the model's own predictions."""
    folder = validation_folder(setup.data, timm.create_model(RESNET))
    folder.transform.transforms.pop()
    rows = _rows(len(folder), setup)
    images, labels = torch.utils.data.default_collate([folder[row] for row in rows])
    images, model = images.to(setup.device), _their_model(name, setup)
    if not (setup.pretrained and name == RESNET):
        with torch.no_grad():
            labels = torch.cat([model(NORMALISE(part)).argmax(1) for part in images.split(8)])
    return images, labels.to(setup.device)


def _our_attack(name: str, attack: Attack, stop: bool, setup: Setup) -> Work:
    model, batch = _our_model(name, setup), _batch(name, setup)
    return lambda: attack(model, *batch, stop_when_fooled=stop).robust.cpu().numpy()


def _torchattacks(name: str, setup: Setup) -> Work:
    model = nn.Sequential(NORMALISE, _their_model(name, setup)).eval()
    images, labels = _batch(name, setup)
    attack = torchattacks.PGD(model, EPS, EPS / STEPS, STEPS, random_start=False)

    def work() -> np.ndarray:
        attacked = attack(images, labels)
        with torch.no_grad():
            return (model(attacked).argmax(1) == labels).cpu().numpy()

    return work


def _foolbox(name: str, setup: Setup) -> Work:
    normalised = nn.Sequential(NORMALISE, _their_model(name, setup)).eval()
    model, batch = foolbox.PyTorchModel(normalised, (0, 1), setup.device), _batch(name, setup)
    attack = foolbox.attacks.LinfPGD(abs_stepsize=EPS / STEPS, steps=STEPS, random_start=False)
    return lambda: ~attack(model, *batch, epsilons=EPS)[2].cpu().numpy()


def _our_sweep(setup: Setup) -> Work:
    model, device = _our_model(RESNET, setup), torch.device(setup.device)
    images = evaluation_images(DataConfig(str(setup.data)), 224)
    dataset = CroppedImages(images, crop_for(model.spec), 224)
    source = EvaluationImages(dataset, _rows(len(images), setup), 64, _workers(setup))
    evaluator = Evaluator(model, [Condition(band) for band in SWEEP], model.spec.mean)

    def work() -> np.ndarray:
        batches = source.batches(range(len(source)), device)
        records = pa.concat_tables(t for batch in batches for t in evaluator.records(batch))
        by_band = records.to_pandas().groupby("band", sort=False)["prediction"]
        return np.stack([predictions for _, predictions in by_band])

    return work


def _timm_sweep(setup: Setup) -> Work:
    model = _their_model(RESNET, setup)
    folder = validation_folder(setup.data, model)
    subset = Subset(folder, _rows(len(folder), setup))
    loader = DataLoader(subset, batch_size=64, num_workers=_workers(setup))

    @torch.no_grad()
    def validate(band: str) -> np.ndarray:
        logits = [model(usual_filter(images.to(setup.device), band)) for images, _ in loader]
        return torch.cat(logits).argmax(1).cpu().numpy()

    return lambda: np.stack([validate(str(band)) for band in SWEEP])


def _workers(setup: Setup) -> int:
    return default_workers(1, setup.device == "cpu")
