from collections import OrderedDict

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import torchvision
from torch import nn

from lightning_freq import BandFilter, InputError, analyze, evaluate, load_config
from lightning_freq.models.stages import features_of
from tests import reference


def with_a_blur():
    torch.manual_seed(0)
    layers = OrderedDict(
        first=nn.Conv2d(3, 4, 1),
        blur=BandFilter("lp4"),
        second=nn.Conv2d(4, 4, 1),
        relu=nn.ReLU(inplace=True),
        flat=nn.Flatten(),
        head=nn.Linear(4 * 16 * 16, 3),
    )
    return nn.Sequential(layers).requires_grad_(False)


def test_a_blur_between_two_stages_shows_in_their_changes_and_their_spectra():
    model, images = with_a_blur(), torch.rand(10, 3, 16, 16)
    data = images, model(images).argmax(1)
    found = analyze(model, data, ["bp1-4", "hp4"], layers="first,second,head", out="run")
    changes = found.layers.set_index(["layer", "removed_band"])["relative_change"]
    without = torch.from_numpy(reference.band_filter(images.double().numpy(), "lp4")).float()
    before, after = model.first(images).flatten(1), model.first(without).flatten(1)
    expected = ((after - before).norm(dim=1) / before.norm(dim=1)).mean()
    assert changes["first", "hp4"] == pytest.approx(float(expected), rel=1e-4)
    assert (
        max(changes["second", "hp4"], changes["head", "hp4"])
        < 1e-5
        < 0.01
        < changes["second", "bp1-4"]
    )
    spectra = pd.read_csv("run/layer_spectra.csv")
    high = spectra[spectra["radius"] >= 4].groupby("layer")["share"].sum()
    assert high["second"] < 1e-9 < 0.01 < high["first"]
    assert len(pd.read_csv("run/layers.csv")) == 6
    assert {"layers", "layer-spectra"} <= set(found.charts)
    assert not any(layer._forward_hooks for layer in model.modules())


@pytest.mark.parametrize(
    ("build", "shapes"),
    [
        (lambda: timm.create_model("test_resnet"), [(32, 32), (16, 16), (8, 8), (4, 4), (2, 2)]),
        (lambda: timm.create_model("test_vit", img_size=64), [(4, 4)] * 6),
        (
            lambda: timm.models.SwinTransformer(
                64, 4, embed_dim=8, depths=(1, 1), num_heads=(1, 1), window_size=4
            ),
            [(16, 16), (8, 8)],
        ),
        (
            torchvision.models.resnet18,
            [*[(32, 32)] * 3, (16, 16), (16, 16), (8, 8), (4, 4), (2, 2), (1, 1)],
        ),
    ],
)
def test_auto_finds_the_stages_and_their_grids(build, shapes):
    found = features_of(build().eval(), ["auto"], torch.rand(2, 3, 64, 64))
    assert [tuple(one.shape[2:]) for one in found.values()] == shapes


def test_tokens_go_back_to_the_places_of_their_patches():
    model = timm.create_model("test_vit", img_size=64).eval()
    images = torch.rand(1, 3, 64, 64)
    found = features_of(model, ["patch_embed", "patch_embed.proj", "pos_drop"], images)
    torch.testing.assert_close(found["patch_embed"], found["patch_embed.proj"])
    places = model.pos_embed[0, 1:].T.reshape(-1, 4, 4)
    torch.testing.assert_close(found["pos_drop"], found["patch_embed"] + places)


def test_eval_looks_at_a_limited_number_of_images_and_names_a_mistyped_layer(trained):
    settings = (f"model.checkpoint={trained}", "eval.layers_limit=3", "eval.bands=lp4")
    evaluate(load_config(*settings, "eval.layers=auto", "out=run"))
    assert np.unique(pd.read_csv("run/layers.csv")["images"]).tolist() == [3]
    with pytest.raises(InputError, match='Did you mean "layer1"'):
        evaluate(load_config(*settings, "eval.layers=layr1", "out=other"))
