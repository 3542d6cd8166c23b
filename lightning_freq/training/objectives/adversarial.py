"""Objectives that train on attacked images. The attack runs in eval mode, as a measurement does."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_freq.attacks import METHODS, ROLES, Attack, attack_band, make_attack
from lightning_freq.attacks.norms import EPS_HINT
from lightning_freq.data.datamodule import TrainingBatch
from lightning_freq.errors import InputError, check_choice, check_range
from lightning_freq.spectral import Band
from lightning_freq.training.objectives.model import Terms, TrainingModel, top1, without_fp16


@dataclass(frozen=True)
class Adversarial:
    """Madry et al. (2018): the cross-entropy on inputs that are attacked in a band, in L∞."""

    band: str = "in"
    eps: float = 1 / 255
    steps: int = 3
    method: str = "fpgd"
    step_size: float | None = None
    random_start: bool = False

    def __post_init__(self) -> None:
        check_choice("method", self.method, METHODS)
        if self.band.lower() not in ROLES:
            Band.parse(self.band)
        check_range("eps", self.eps, 0, 0.5, EPS_HINT)
        check_range("steps", self.steps, 1, 1000)
        check_range("step_size", self.step_size, 0, 1, EPS_HINT)

    def __call__(self, model: TrainingModel, batch: TrainingBatch) -> Terms:
        logits = model(self.attacked(model, batch.inputs, batch.labels))
        loss = model.cross_entropy(logits, batch.labels)
        return {"loss": loss, "top1": top1(logits, batch.labels)}

    def attack(self, training_band: Band, height: int, width: int) -> Attack:
        band = attack_band(self.band, training_band)
        if self.band.lower() == "out" and not band.bins(height, width):
            raise InputError(f'the attack band is "out", but nothing is outside "{training_band}".')
        band.check(height, width)
        return make_attack(
            self.method,
            band,
            self.eps,
            steps=self.steps,
            step_size=self.step_size,
            random_start=self.random_start,
        )

    def attacked(self, model: TrainingModel, inputs: Tensor, labels: Tensor) -> Tensor:
        """The inputs, changed so as to raise their cross-entropy with these hard or soft labels."""
        attack = self.attack(model.band, *inputs.shape[-2:])
        seeds = torch.randint(2**31, (len(labels),)).tolist()
        with without_fp16(inputs.device):
            return attack.run(model, inputs, labels, seeds=seeds, training=True).images


@dataclass(frozen=True)
class Trades:
    """Zhang et al. (2019): CE(x) + beta · KL(p(x) ‖ p(x′)), where x′ maximises that divergence.

    The attack is F-PGD in the band, from a random start, in steps of 2.5·eps/steps. Then x and x′
    go through the network as one batch, so BatchNorm is updated once, on their mix.
    """

    band: str = "in"
    eps: float = 8 / 255
    beta: float = 6.0
    steps: int = 10

    def __post_init__(self) -> None:
        Adversarial(self.band, self.eps, self.steps)
        check_range("beta", self.beta, 0, 1000)

    @property
    def adversary(self) -> Adversarial:
        step_size = min(2.5 / self.steps, 2) * self.eps
        return Adversarial(self.band, self.eps, self.steps, "fpgd", step_size, random_start=True)

    def __call__(self, model: TrainingModel, batch: TrainingBatch) -> Terms:
        with torch.no_grad(), model.evaluating():
            predicted = model(batch.inputs).softmax(1)
        # The divergence from a fixed prediction is the cross-entropy with it, less a constant.
        attacked = self.adversary.attacked(model, batch.inputs, predicted)
        natural, robust = model(torch.cat([batch.inputs, attacked])).chunk(2)
        cross_entropy = model.cross_entropy(natural, batch.labels)
        divergence = F.kl_div(
            robust.log_softmax(1), natural.log_softmax(1), reduction="batchmean", log_target=True
        )
        return {
            "loss": cross_entropy + self.beta * divergence,
            "cross_entropy": cross_entropy,
            "divergence": divergence,
            "top1": top1(natural, batch.labels),
        }
