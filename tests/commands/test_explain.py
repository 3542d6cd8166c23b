from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn

from lightning_freq import InputError, explain, load_classifier
from tests import tiny


def test_a_linear_models_map_is_the_product_of_its_weights_and_the_images_spectra():
    torch.manual_seed(0)
    model, images = nn.Sequential(nn.Flatten(), nn.Linear(3 * 9 * 12, 4)), torch.rand(2, 3, 9, 12)
    found = explain(model, images, [3, 0], fill=0.25)
    weights = model[1].weight.detach()[[3, 0]].view(2, 3, 9, 12).double().numpy()
    product = np.conj(np.fft.fft2(weights)) * np.fft.fft2(images.double().numpy() - 0.25)
    expected = np.fft.fftshift(product.real.sum(1), axes=(1, 2)) / (9 * 12)
    np.testing.assert_allclose(found.maps, expected, atol=1e-6)
    np.testing.assert_allclose(found.rings.sum(1), expected.sum((1, 2)), atol=1e-5)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_a_map_adds_up_to_the_change_in_the_output(name):
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=5, **{"img_size": 32} if "vit" in name else {})
    images = torch.rand(2, 3, 32, 32)
    found = explain(model, (images * 255).byte().permute(0, 2, 3, 1).numpy(), mean=0.5, std=0.25)
    outputs = model.eval()(((images * 255).byte() / 255 - 0.5) / 0.25) - model(0 * images)
    expected = outputs[range(2), found.labels].tolist()
    assert found.maps.sum((1, 2)).tolist() == pytest.approx(expected, rel=0.01)


def test_it_finds_the_wave_that_gives_the_class_and_the_control_agrees(trained, stripes):
    files = [stripes / f"val/{name}/val_{name}_00.png" for name in tiny.WAVES]
    found = explain(load_classifier(trained), np.stack([Image.open(file) for file in files]))
    table = found.table
    assert (table["class"].tolist(), table["top_radius"].tolist()) == (list(tiny.WAVES), [5] * 3)
    for centred, (ky, kx) in zip(found.maps, tiny.WAVES.values(), strict=True):
        assert centred[16 + ky, 16 + kx] == pytest.approx(float(centred.max()), rel=1e-4)
    assert (table["output_without_top"] < table["output_without_random"]).all()
    found.save("why.png")
    assert Image.open("why.png").size == found.picture.size
    found.save("why.html")
    for page in (Path("why.html").read_text(), found._repr_html_()):
        assert "adds most to the logit lies at radius 5." in page
        assert "In 3 of 3 images" in page
    curves = found.page().main.table
    assert curves.groupby("image")["attribution"].sum().tolist() == pytest.approx(
        table["sum"].tolist(), rel=1e-4
    )
    with pytest.raises(InputError, match=r"\.png or \.html"):
        found.save("why.pdf")


def test_gradients_that_do_not_add_up_are_refused():
    class Detached(nn.Module):
        def forward(self, pixels):
            return (pixels + 3 * pixels.detach()).mean((2, 3))

    with pytest.raises(InputError, match="cannot explain"):
        explain(Detached(), torch.rand(1, 3, 8, 8) / 4)


def test_a_bare_module_is_asked_for_its_normalisation():
    with pytest.raises(InputError, match="normalisation"):
        explain(tiny.network(), torch.zeros(1, 3, 16, 16, dtype=torch.uint8))
