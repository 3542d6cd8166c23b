"""The class that a targeted attack aims for."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_freq.attacks.checks import check_labels
from lightning_freq.errors import InputError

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
