"""An attack as a perturbation, the controls that are made from its result, and distances."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lightning_freq.attacks import Attack, MinNormAttack, ThoroughAttack
from lightning_freq.attacks.checks import audit
from lightning_freq.attacks.losses import is_wrong
from lightning_freq.attacks.noise import matched_noise
from lightning_freq.attacks.state import NEVER, AttackResult
from lightning_freq.evaluation.perturbations.base import Perturbation, PerturbationInput, Perturbed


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

    def apply(self, batch: PerturbationInput) -> Perturbed:
        if batch.placement == "filter_last":
            return self._audited(batch, *self._after_all_steps(batch))
        return self._until_fooled(batch)

    def _until_fooled(self, batch: PerturbationInput) -> Perturbed:
        clean, labels, logits = batch.pixels, batch.labels, batch.clean_logits().clone()
        right = ~is_wrong(logits, labels)
        images, columns = clean.clone(), self._unattacked(right)
        rows = (right & ~self._reuse(batch, Perturbed(images, columns, logits))).nonzero()[:, 0]
        if len(rows) and not self._filter_removes(batch):
            seeds = [batch.seeds[row] for row in rows.tolist()]
            result = self.attack.run(
                batch.model,
                clean[rows],
                labels[rows],
                stop_when_fooled=True,
                seeds=seeds,
                is_random=batch.is_random,
            )
            images[rows], logits[rows] = result.images, result.logits
            _fill_in(columns, rows, result)
        return Perturbed(images, vars(audit(clean, images, self.attack.band)) | columns, logits)

    def _reuse(self, batch: PerturbationInput, found: Perturbed) -> Tensor:
        """Copy in what the thorough attack fooled within a smaller budget, and say which rows.

        `found` is noted for the next budget, by when it has been filled in.
        """
        attack, reused = self.attack, torch.zeros_like(batch.labels, dtype=torch.bool)
        if not isinstance(attack, ThoroughAttack):
            return reused
        key = attack.band, attack.norm, attack.seed
        eps, earlier = batch.memo.get(key, (torch.inf, None))
        batch.memo[key] = attack.eps, found
        if eps < attack.eps and found.logits is not None:
            reused = earlier.columns["fooled_step"] > 0
            found.pixels[reused], found.logits[reused] = (
                earlier.pixels[reused],
                earlier.logits[reused],
            )
            found.columns["fooled_step"][reused] = earlier.columns["fooled_step"][reused]
            for row in reused.nonzero()[:, 0].tolist():
                found.columns["stage"][row] = earlier.columns["stage"][row]
        return reused

    def _unattacked(self, right: Tensor) -> dict[str, Any]:
        """The attack's own columns, as they stand after one pass on the clean images."""
        fooled_step = torch.where(right, NEVER, 0)
        columns: dict[str, Any] = {"fooled_step": fooled_step}
        columns["passes"] = torch.ones_like(fooled_step)
        columns["masked"] = torch.zeros_like(right)
        if self.attack.target is not None:
            columns["target"] = torch.full_like(fooled_step, -1)
        if isinstance(self.attack, ThoroughAttack):
            columns["stage"] = ["" if is_right else "clean" for is_right in right.tolist()]
        return columns

    def _after_all_steps(self, batch: PerturbationInput) -> tuple[Tensor, Tensor]:
        """The attacked images, and whether the attack was masked on each."""
        if self._filter_removes(batch):
            return batch.pixels, torch.zeros_like(batch.labels, dtype=torch.bool)
        given = batch.model, batch.pixels, batch.labels
        result = batch.shared(
            self.attack,
            lambda: self.attack.run(*given, seeds=batch.seeds, is_random=batch.is_random),
        )
        return result.images, result.masked

    def _audited(self, batch: PerturbationInput, images: Tensor, masked: Tensor) -> Perturbed:
        columns = vars(audit(batch.pixels, images, self.attack.band))
        return Perturbed(images, columns | {"masked": masked})

    def _filter_removes(self, batch: PerturbationInput) -> bool:
        """Through a disjoint filter, the in-band gradient is exactly 0, and so is δ."""
        return batch.placement == "adaptive" and not self.attack.band.overlaps(
            batch.band, *batch.pixels.shape[-2:]
        )


def _fill_in(columns: dict[str, Any], rows: Tensor, result: AttackResult) -> None:
    columns["fooled_step"][rows], columns["passes"][rows] = result.fooled_step, result.passes
    columns["masked"][rows] = result.masked
    if result.targets is not None:
        columns["target"][rows] = result.targets
    for row, stage in zip(rows.tolist(), result.stage or (), strict=False):
        columns["stage"][row] = stage


class Distance(Attacked):
    """The smallest change that fools the model, with its norm in the column `distance`."""

    family = "distance"

    def apply(self, batch: PerturbationInput) -> Perturbed:
        assert isinstance(self.attack, MinNormAttack)
        found = self._until_fooled(batch)
        step, norms = found.columns["fooled_step"], found.columns[self.attack.norm]
        top = batch.clean_logits().topk(2).values
        columns = {
            "distance": norms.where(step != NEVER, torch.inf),
            "largest_norm": torch.full_like(norms, self.attack.largest_norm(batch.pixels)),
            "gap": top[:, 0] - top[:, 1],
        }
        return replace(found, columns={**found.columns, **columns})


def as_perturbation(attack: Attack) -> Attacked:
    return Distance(attack) if isinstance(attack, MinNormAttack) else Attacked(attack)


class Rounded(Attacked):
    """The attacked image, rounded to 8 bits."""

    family = "control"

    def columns(self) -> dict[str, Any]:
        return super().columns() | {"attack": f"{self.attack.method}_8bit"}

    def apply(self, batch: PerturbationInput) -> Perturbed:
        clean, (attacked, masked) = batch.pixels, self._after_all_steps(batch)
        rounded = torch.clamp(
            (attacked * 255).round() / 255, clean.clamp(max=0), clean.clamp(min=1)
        )
        return self._audited(batch, rounded, masked)


class MatchedNoise(Attacked):
    """Random noise in the attack's band, with the attack's energy."""

    family = "control"

    def columns(self) -> dict[str, Any]:
        return super().columns() | {"attack": f"noise_like_{self.attack.method}"}

    def apply(self, batch: PerturbationInput) -> Perturbed:
        attacked, masked = self._after_all_steps(batch)
        noise = matched_noise(attacked - batch.pixels, self.attack.band, batch.seeds)
        return self._audited(batch, batch.pixels + noise, masked)
