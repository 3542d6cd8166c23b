import copy

import pytest
import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.nn import functional as F

from lightning_freq import BandModule
from tests import tiny


def muon_direction(matrix):
    """The quintic acts on each singular value alone, so an SVD gives it without any iteration."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return 0.2 * max(matrix.shape) ** 0.5 * (left * values) @ right


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_matrices_follow_the_formula_and_biases_follow_torchs_adamw(layout):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 9, 1), nn.Flatten(), nn.Linear(36, 5)
    network = nn.Sequential(*layers).to(memory_format=layout)
    expected = copy.deepcopy(network)
    batches = [(torch.rand(16, 3, 4, 4), torch.randint(5, (16,))) for _ in range(3)]
    module = BandModule(
        network, optimizer="muon", lr=0.04, momentum=0.8, weight_decay=0.5, label_smoothing=0
    )
    Trainer(max_steps=3, **tiny.QUIET).fit(module, iter(batches))

    biases = torch.optim.AdamW([layer.bias for layer in expected[::2]], betas=(0.8, 0.999))
    velocities = {layer.weight: 0 for layer in expected[::2]}
    for (pixels, labels), rate in zip(batches, (0.04, 0.03, 0.01), strict=True):
        expected.zero_grad()
        F.cross_entropy(expected(pixels), labels).backward()
        biases.param_groups[0].update(lr=rate, weight_decay=0)
        biases.step()
        for weight in velocities:
            velocities[weight] = 0.8 * velocities[weight] + weight.grad
            direction = muon_direction((weight.grad + 0.8 * velocities[weight]).flatten(1))
            weight.data = (weight - rate * (0.5 * weight + direction.view(weight.shape))).float()
    torch.testing.assert_close(network.state_dict(), expected.state_dict(), rtol=0, atol=2e-5)
