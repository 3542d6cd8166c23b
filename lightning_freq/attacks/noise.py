"""Random perturbations. Each image has its own seed, so its batch does not matter."""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_freq.spectral import Band, keep_band


def seeds_from_pixels(images: Tensor, seed: int) -> list[int]:
    return [zlib.crc32(image.numpy().tobytes(), seed) for image in images.cpu()]


def seeds_from_ids(ids: Sequence[str], seed: int) -> list[int]:
    return [zlib.crc32(name.encode(), seed) for name in ids]


def uniform_noise(like: Tensor, seeds: Sequence[int]) -> Tensor:
    """Uniform on [−1, 1]. Drawn on the CPU, so every device gets the same values."""
    draws = [
        torch.rand(like.shape[1:], generator=torch.Generator().manual_seed(seed)) for seed in seeds
    ]
    return torch.stack(draws).to(like) * 2 - 1


def matched_noise(delta: Tensor, band: Band, seeds: Sequence[int]) -> Tensor:
    """In-band noise with the L2 norm of each image's `delta`: the control for an attack."""
    # Other seeds than a random start's, which would correlate the noise with the attack.
    noise = keep_band(uniform_noise(delta, [seed + 1 for seed in seeds]), band)
    norm, target = (
        torch.linalg.vector_norm(x, dim=(1, 2, 3), keepdim=True) for x in (noise, delta)
    )
    return noise * (target / norm)


def normal_noise(like: Tensor, seeds: Sequence[int], purpose: str) -> Tensor:
    """Standard normal. Each `purpose` has draws of its own."""
    own = (zlib.crc32(purpose.encode(), seed) for seed in seeds)
    generators = (torch.Generator().manual_seed(seed) for seed in own)
    return torch.stack([torch.randn(like.shape[1:], generator=one) for one in generators]).to(like)
