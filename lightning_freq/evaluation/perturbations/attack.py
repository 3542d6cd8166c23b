"""An attack as a perturbation, and the two controls that are made from its result."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lightning_freq.attacks import Attack, ThoroughAttack
from lightning_freq.attacks.checks import audit
from lightning_freq.attacks.losses import is_wrong
from lightning_freq.attacks.noise import matched_noise
from lightning_freq.attacks.result import NEVER, AttackResult
from lightning_freq.evaluation.perturbation_input import PerturbationInput
from lightning_freq.evaluation.perturbations.base import Perturbation, Perturbed


@dataclass(frozen=True)
class Attacked(Perturbation):
    attack: Attack

    family = "attack"

    @property
    def key(self) -> str:
        settings = (f"{name}={value}" for name, value in vars(self.attack).items())
        return ":".join([self.columns()["attack"], *settings])

    def columns(self) -> dict[str, Any]:
        attack = self.attack
        return {
            "attack": attack.method,
            "attack_band": str(attack.band),
            "eps": attack.eps,
            "steps": attack.steps,
            "norm": attack.norm,
            "variant": attack.variant,
        }

    def check(self, height: int, width: int) -> None:
        self.attack.band.check(height, width)

    def apply(self, scene: PerturbationInput) -> Perturbed:
        if scene.placement == "filter_last":
            return self._audited(scene, self._after_all_steps(scene))
        return self._until_fooled(scene)

    def _until_fooled(self, scene: PerturbationInput) -> Perturbed:
        clean, labels, logits = scene.pixels, scene.labels, scene.clean_logits().clone()
        right = ~is_wrong(logits, labels)
        images, columns = clean.clone(), self._unattacked(right)
        rows = right.nonzero()[:, 0]
        if len(rows) and not self._filter_removes(scene):
            seeds = [scene.seeds[row] for row in rows.tolist()]
            result = self.attack.run(
                scene.model, clean[rows], labels[rows], stop_when_fooled=True, seeds=seeds
            )
            images[rows], logits[rows] = result.images, result.logits
            _fill_in(columns, rows, result)
        return Perturbed(images, vars(audit(clean, images, self.attack.band)) | columns, logits)

    def _unattacked(self, right: Tensor) -> dict[str, Any]:
        """The attack's own columns, as they stand after one pass on the clean images."""
        fooled_step = torch.where(right, NEVER, 0)
        columns: dict[str, Any] = {"fooled_step": fooled_step}
        columns["passes"] = torch.ones_like(fooled_step)
        if self.attack.target is not None:
            columns["target"] = torch.full_like(fooled_step, -1)
        if isinstance(self.attack, ThoroughAttack):
            columns["stage"] = ["" if is_right else "clean" for is_right in right.tolist()]
        return columns

    def _after_all_steps(self, scene: PerturbationInput) -> Tensor:
        if self._filter_removes(scene):
            return scene.pixels
        return scene.shared(
            self.attack,
            lambda: (
                self.attack.run(scene.model, scene.pixels, scene.labels, seeds=scene.seeds).images
            ),
        )

    def _audited(self, scene: PerturbationInput, images: Tensor) -> Perturbed:
        return Perturbed(images, vars(audit(scene.pixels, images, self.attack.band)))

    def _filter_removes(self, scene: PerturbationInput) -> bool:
        """Through a disjoint filter, the in-band gradient is exactly 0, and so is δ."""
        return scene.placement == "adaptive" and not self.attack.band.overlaps(
            scene.band, *scene.pixels.shape[-2:]
        )


def _fill_in(columns: dict[str, Any], rows: Tensor, result: AttackResult) -> None:
    columns["fooled_step"][rows], columns["passes"][rows] = result.fooled_step, result.passes
    if result.targets is not None:
        columns["target"][rows] = result.targets
    for row, stage in zip(rows.tolist(), result.stage or (), strict=False):
        columns["stage"][row] = stage


class Rounded(Attacked):
    """The attacked image, rounded to 8 bits."""

    family = "control"

    def columns(self) -> dict[str, Any]:
        return super().columns() | {"attack": f"{self.attack.method}_8bit"}

    def apply(self, scene: PerturbationInput) -> Perturbed:
        clean, rounded = scene.pixels, (self._after_all_steps(scene) * 255).round() / 255
        return self._audited(scene, torch.clamp(rounded, clean.clamp(max=0), clean.clamp(min=1)))


class MatchedNoise(Attacked):
    """Random noise in the attack's band, with the attack's energy."""

    family = "control"

    def columns(self) -> dict[str, Any]:
        return super().columns() | {"attack": f"noise_like_{self.attack.method}"}

    def apply(self, scene: PerturbationInput) -> Perturbed:
        delta = self._after_all_steps(scene) - scene.pixels
        noise = matched_noise(delta, self.attack.band, scene.seeds)
        return self._audited(scene, scene.pixels + noise)


CONTROLS: dict[str | None, type[Attacked]] = {
    None: Attacked,
    "8bit": Rounded,
    "noise": MatchedNoise,
}
