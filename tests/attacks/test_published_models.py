import pytest
import torch

from benchmarks.robustness import as_tensors, load_images, load_model
from lightning_freq import StrictPGD, ThoroughAttack
from lightning_freq.models.optimise import frozen_copy

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def resnet2b(real_data):
    return load_model("resnet2b", real_data / "cifar10-models").eval()


@pytest.fixture(scope="module")
def cifar(real_data):
    return as_tensors(*load_images(real_data / "cifar10-test"), "cpu")


# At 1/255 the bounds are 57.16 and 62.4. That takes as long again, and runs the same code.
@pytest.mark.parametrize(("levels", "certified", "most"), [(2, 26.88, 55.0)])
def test_resnet2b_keeps_about_its_published_accuracy(resnet2b, cifar, levels, certified, most):
    robust = 0
    for images, labels in zip(*(tensor.split(1000) for tensor in cifar), strict=True):
        result = ThoroughAttack(eps=levels / 255)(frozen_copy(resnet2b), images, labels)
        with torch.no_grad():
            assert torch.equal(resnet2b(result.images).argmax(1) == labels, result.robust)
        assert (result.images - images).abs().max() <= levels / 255 + 1e-7
        assert 0 <= result.images.min() <= result.images.max() <= 1
        robust += int(result.robust.sum())
    print(f"robust at {levels}/255: {robust / 100}%")
    assert certified <= robust / 100 <= most


@pytest.mark.parametrize("band", ["lp4", "bp4-8", "hp8"])
def test_in_a_band_it_is_no_weaker_than_strict_with_five_times_its_steps(resnet2b, cifar, band):
    batch = frozen_copy(resnet2b), *(tensor[:100] for tensor in cifar)
    result = ThoroughAttack(band, 8 / 255)(*batch)
    assert not (result.robust & ~StrictPGD(band, 8 / 255, 50)(*batch).robust).any()
    assert result.audit.leak.max() < 1e-4
