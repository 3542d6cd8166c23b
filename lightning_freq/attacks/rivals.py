"""Which wrong classes an attack should try.

A *rival* is a wrong class. Its *lead* is z_rival − z_label, and its *gap* is what the lead lacks
of 0 on the clean image. The nearest boundary is that of the rival with the least gap for the
length of its gradient in the band, which need not be a rival with a small gap.
"""

import torch
from torch import Tensor

from lightning_freq.attacks.forward import predict
from lightning_freq.attacks.noise import normal_noise
from lightning_freq.attacks.result import Task
from lightning_freq.spectral import Band, keep_band

PROBES = 64
"""With so many, the length of a gradient is known to within a tenth."""

_PROBE_DEVIATION = 1 / 255


def leads_of(logits: Tensor, labels: Tensor) -> Tensor:
    """N×classes: z − z_label, with −∞ for the label itself."""
    leads = (logits - logits.gather(1, labels[:, None])).nan_to_num(-torch.inf, None, -torch.inf)
    return leads.scatter(1, labels[:, None], -torch.inf)


def probe(task: Task, band: Band, number: int) -> Tensor:
    """Noise in the band, of one grey level a pixel. It follows from each image's seed."""
    noise = keep_band(normal_noise(task.clean, task.seeds, f"probe {number}"), band)
    return noise * (_PROBE_DEVIATION / noise.square().mean((1, 2, 3), keepdim=True).sqrt())


def reach(task: Task, band: Band, logits: Tensor) -> Tensor:
    """N×classes: each rival's in-band gradient over its gap, up to a factor for each image.

    A gradient for each of 1,000 classes would cost too much. But noise moves every lead in
    proportion to the length of its gradient, so `PROBES` forward passes measure them all.
    """
    leads, squares = leads_of(logits, task.labels), torch.zeros_like(logits)
    for number in range(PROBES):
        moved = predict(task.model, task.clean + probe(task, band, number))
        squares += (leads_of(moved, task.labels) - leads).nan_to_num(0, 0, 0).square()
    return squares.sqrt() / (-leads).clamp_min(1e-30)
