"""What an attack maximises, and the classes that it aims for.

A *rival* is a wrong class. Its *lead* is z_rival − z_label, and its *gap* is what the lead lacks
of 0 on the clean image. The nearest boundary is that of the rival with the least gap for the
length of its gradient in the band, which need not be a rival with a small gap.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from lightning_freq.attacks.checks import check_labels
from lightning_freq.attacks.forward import predict
from lightning_freq.attacks.noise import normal_noise
from lightning_freq.attacks.state import Task
from lightning_freq.errors import InputError, check_choice
from lightning_freq.spectral import Band, keep_band

Loss = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""Takes logits, labels and, if the attack is targeted, the class to aim for."""

# Below this, under four digits of 1 − p(label) are left in fp32, and at −17 none.
_SATURATED_LOG_ODDS = -9.0
PROBES = 64
"""With so many, the length of a gradient is known to within a tenth."""

_PROBE_DEVIATION = 1 / 255


def cross_entropy(logits: Tensor, labels: Tensor, targets: Tensor | None = None) -> Tensor:
    """−log p(label), or log p(target).

    For a confident model p rounds to 1, and the label drops out of the gradient. There the
    log-odds log((1 − p) / p) stand in: they order images alike, and their gradient has the
    direction that the cross-entropy's would have without rounding.
    """
    if targets is not None:
        return -cross_entropy(logits, targets)
    # In fp16 a small gradient underflows inside the model long before p rounds to 1.
    limit = torch.inf if logits.dtype == torch.float16 else _SATURATED_LOG_ODDS
    logits = logits.float()
    log_odds = _without(logits, labels).logsumexp(1) - _at(logits, labels)
    plain = F.cross_entropy(logits, labels, reduction="none")
    return torch.where(log_odds < limit, log_odds, plain)


def margin(logits: Tensor, labels: Tensor, targets: Tensor | None = None) -> Tensor:
    """The best other logit less the label's, or the target's less the best other."""
    if targets is not None:
        return -margin(logits, targets)
    return _without(logits, labels).amax(1).float() - _at(logits, labels)


def lead(logits: Tensor, labels: Tensor, rivals: Tensor) -> Tensor:
    """z_rival − z_label. Once it is positive the model is wrong, whichever class wins."""
    return _at(logits, rivals) - _at(logits, labels)


def dlr(logits: Tensor, labels: Tensor, targets: Tensor | None = None) -> Tensor:
    """The difference-of-logits ratio of Croce and Hein (2020), with z₁ ≥ z₂ ≥ … the sorted logits:
    margin / (z₁ − z₃), or (z_target − z_label) / (z₁ − (z₃ + z₄) / 2)."""
    needed = 3 if targets is None else 4
    if logits.shape[1] < needed:
        name = "dlr" if targets is None else "targeted dlr"
        raise InputError(
            f"the {name} loss needs {needed} classes or more, "
            f"and the model has {logits.shape[1]}. Use the loss margin."
        )
    top = logits.float().topk(needed).values
    difference = margin(logits, labels) if targets is None else lead(logits, labels, targets)
    return difference / (top[:, 0] - top[:, 2:].mean(1) + 1e-12)


LOSSES: dict[str, Loss] = {"ce": cross_entropy, "margin": margin, "dlr": dlr}


def loss_name(key: str, given: str) -> str:
    """The name that records use, for one typed in any letter case or spelt out."""
    name = str(given).lower()
    name = "ce" if name in ("cross-entropy", "cross_entropy") else name
    check_choice(key, name, LOSSES)
    return name


def is_wrong(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.argmax(1) != labels) | logits.isnan().any(1)


def _at(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(1, classes[:, None])[:, 0].float()


def _without(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.scatter(1, classes[:, None], -torch.inf)


TARGET_RULES = ("likeliest", "least_likely", "random")


def choose_targets(rule: str, logits: Tensor, labels: Tensor, seeds: Sequence[int]) -> Tensor:
    """One wrong class for each image, from its clean logits or its own seed."""
    classes = logits.shape[1]
    if rule == "random":
        draws = [
            int(torch.randint(1, classes, (), generator=torch.Generator().manual_seed(seed + 2)))
            for seed in seeds
        ]
        return (labels + labels.new_tensor(draws)) % classes
    scores = logits if rule == "likeliest" else -logits
    return scores.scatter(1, labels[:, None], -torch.inf).argmax(1)


def check_targets(targets: Tensor, labels: Tensor, outputs: int) -> None:
    check_labels(targets, len(labels), outputs, "targets")
    if same := int((targets.cpu() == labels.cpu()).sum()):
        raise InputError(
            f"{same:,} of the targets equal their image's label: expected a wrong class for each. "
            "Leave those images out."
        )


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
