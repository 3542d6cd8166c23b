import numpy as np
import pytest
import torch
from scipy import optimize
from torch import nn

from lightning_freq import BandFilter, MinNormAttack, ThoroughAttack
from tests import reference, tiny

SIDE = 10


def linear(classes=4):
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * SIDE**2, classes)).requires_grad_(False)


def basis_of(band):
    """Orthonormal columns that span the band."""
    projection = reference.band_filter(np.eye(SIDE**2).reshape(-1, 1, SIDE, SIDE), band)
    values, vectors = np.linalg.eigh(projection.reshape(SIDE**2, -1))
    return np.kron(np.eye(3), vectors[:, values > 0.5])


def least_linf(basis, gradient, gap, pixels):
    size = np.ones((len(basis), 1))
    rows = [[basis, -size], [-basis, -size], [basis, 0 * size], [-basis, 0 * size]]
    limits = np.r_[np.zeros(2 * len(basis)), 1 - pixels, pixels, -gap]
    cost = np.r_[np.zeros(basis.shape[1]), 1]
    matrix = np.block([*rows, [-gradient[None], np.zeros((1, 1))]])
    found = optimize.linprog(cost, matrix, limits, bounds=(None, None))
    return found.fun if found.success else np.inf


def least_l2(basis, gradient, gap, pixels):
    """Least-distance programming, as in Lawson and Hanson (1974)."""
    rows = np.vstack([np.vstack([-basis, basis, gradient]).T, np.r_[pixels - 1, -pixels, gap]])
    target = np.r_[np.zeros(basis.shape[1]), 1]
    residual = rows @ optimize.nnls(rows, target, maxiter=100_000)[0] - target
    is_possible = np.linalg.norm(residual) > 1e-7
    return np.linalg.norm(residual[:-1] / residual[-1]) if is_possible else np.inf


@pytest.mark.parametrize("norm", ["l2", "linf"])
@pytest.mark.parametrize("band", ["full", "lp3", "bp3-4"])
def test_on_a_linear_model_distances_are_within_a_per_cent_of_the_optimum(band, norm):
    model, basis = linear(), basis_of(band)
    images = (1.02 * torch.rand(4, 3, SIDE, SIDE) - 0.01).clamp(0, 1)
    logits, weight = model(images).double().numpy(), model[1].weight.double().numpy()
    labels, least = logits.argmax(1), least_l2 if norm == "l2" else least_linf
    exact = [
        min(
            least(basis, (weight[rival] - weight[label]) @ basis, z[label] - z[rival], pixels)
            for rival in {0, 1, 2, 3} - {label}
        )
        for pixels, label, z in zip(images.flatten(1).double().numpy(), labels, logits, strict=True)
    ]
    result = MinNormAttack(band, norm)(model, images, torch.tensor(labels))
    # The leak that is allowed can bring an image a little nearer than the band alone does.
    assert (result.distance.numpy() / exact).tolist() == pytest.approx([0.99] * 4, abs=0.02)
    assert (model(result.images).argmax(1).numpy() != labels).all()
    torch.testing.assert_close(getattr(result.audit, norm), result.distance)
    assert result.audit.leak.max() < 1e-4
    assert not result.audit.out_of_range.any()


def test_a_wrong_image_is_at_0_and_one_that_cannot_be_fooled_is_at_infinity():
    model = nn.Sequential(BandFilter("lp3"), linear())
    images = torch.rand(3, 3, SIDE, SIDE)
    labels = model(images).argmax(1)
    labels[0] = (labels[0] + 1) % 4
    filtered_out = MinNormAttack("hp3", "l2")(model, images, labels)
    too_far = MinNormAttack("lp3", eps=1e-5)(model, images, labels)
    for result in (filtered_out, too_far):
        assert result.distance.tolist() == [0, np.inf, np.inf]
        assert torch.equal(result.images, images)
    assert (filtered_out.largest_norm, too_far.largest_norm) == (300**0.5, 1e-5)
    top = model(images).topk(2).values
    torch.testing.assert_close(too_far.gap, top[:, 0] - top[:, 1])


@pytest.mark.parametrize(("band", "norm"), [("full", "linf"), ("hp4", "l2")])
def test_one_attack_gives_what_the_thorough_one_does_at_each_budget(band, norm):
    model = tiny.network()
    images, labels = tiny.labelled(model, 16)
    distance = MinNormAttack(band, norm)(model, images, labels).distance
    for eps in distance.quantile(torch.tensor([0.3, 0.7])).tolist():
        robust = ThoroughAttack(band, eps, norm)(model, images, labels).robust
        assert not (~robust & (distance > 1.01 * eps)).any()


def test_an_images_distance_does_not_depend_on_its_batch():
    model = linear(classes=30)
    images = torch.rand(5, 3, SIDE, SIDE)
    labels, attack = model(images).argmax(1), MinNormAttack("full", "l2")
    alone = [attack(model, images[[row]], labels[[row]]).distance for row in range(5)]
    together = attack(model, images, labels).distance
    torch.testing.assert_close(torch.cat(alone), together, rtol=2e-3, atol=0)
