"""What a model does besides mapping one image to fixed logits, and how to see past that."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_freq.attacks.forward import input_gradient, logits_of, predict

DRAWS = 16
"""The passes over which a random model's logits are averaged."""

_REPEATS = 8
# For a model that uses torch's generator, to find a change that it makes only now and then.
_REPEATS_IF_IT_DRAWS = 200


@dataclass(frozen=True)
class Habits:
    outputs: int
    is_random: bool
    """One batch gives different outputs, through randomness or through a state that it keeps."""
    depends_on_batch: bool
    returns_probabilities: bool


@torch.no_grad()
def find_habits(model: nn.Module, images: Tensor) -> Habits:
    """Try a model in eval mode on the first image, beside made-up ones."""
    image = images[:1].float()
    # Noise has no symmetry that could hide a flip or a shift.
    noise = torch.rand(image.shape, generator=torch.Generator().manual_seed(0)).to(image)
    pair, other_pair = torch.cat([image, noise]), torch.cat([image, noise / 4])
    before = _generator_state(image.device)
    first = _together(model, pair)
    draws = not torch.equal(before, _generator_state(image.device))
    repeats = _REPEATS_IF_IT_DRAWS if draws else _REPEATS
    is_random = any(_differ(first, _together(model, pair)) for _ in range(repeats))
    return Habits(
        outputs=first.shape[1],
        is_random=is_random,
        depends_on_batch=not is_random and _differ(first[0], _together(model, other_pair)[0]),
        # Half precision rounds a sum of probabilities by up to 1%.
        returns_probabilities=bool(first.min() >= 0 and (first.sum(1) - 1).abs().max() < 0.01),
    )


def _together(model: nn.Module, images: Tensor) -> Tensor:
    return logits_of(model, images).float()


def _differ(first: Tensor, second: Tensor) -> bool:
    scale = float(first.nan_to_num(0, 0, 0).abs().max())
    return not torch.allclose(first, second, rtol=0, atol=1e-4 * scale, equal_nan=True)


def _generator_state(device: torch.device) -> Tensor:
    on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return torch.cat([torch.get_rng_state(), *on_gpu])


class Steadied(nn.Module):
    """A model as an attack should see it: with logits, and averaged over its randomness."""

    def __init__(self, model: nn.Module, habits: Habits) -> None:
        super().__init__()
        self.model, self.habits = model, habits

    def forward(self, pixels: Tensor) -> Tensor:
        if self.habits.is_random:
            output = _MeanOfDraws.apply(pixels, self.model)
        else:
            output = logits_of(self.model, pixels).float()
        return output.clamp_min(1e-37).log() if self.habits.returns_probabilities else output


class _MeanOfDraws(torch.autograd.Function):
    """Expectation over transformation (Athalye et al., 2018). The backward pass makes draws of
    its own, which is unbiased, and holds the activations of only one at a time."""

    @staticmethod
    def forward(ctx: Any, pixels: Tensor, model: nn.Module) -> Tensor:
        ctx.save_for_backward(pixels)
        ctx.model = model
        return torch.stack([predict(model, pixels) for _ in range(DRAWS)]).mean(0)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        x = ctx.saved_tensors[0].detach().requires_grad_()
        total = torch.zeros_like(x)
        for _ in range(DRAWS):
            with torch.enable_grad():
                score = (logits_of(ctx.model, x) * gradients[0]).sum(1)
            total += input_gradient(score, x)
        return total / DRAWS, None
