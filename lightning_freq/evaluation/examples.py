"""The tensors behind the example pictures."""

from collections.abc import Iterable

from torch import Tensor, nn

from lightning_freq.attacks import Attack


def attack_examples(
    model: nn.Module, inputs: Tensor, labels: Tensor, attacks: Iterable[Attack]
) -> dict[str, Tensor]:
    """The inputs after all steps of each attack, by the attack's name."""
    return {
        f"{attack.method} in {attack.band}, eps {attack.eps * 255:.3g}/255": (
            attack.run(model, inputs, labels).images
        )
        for attack in attacks
    }
