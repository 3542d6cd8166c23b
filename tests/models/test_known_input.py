"""A model's input is known from its weights or from the user, and is never guessed."""

import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from timm.data import create_transform, resolve_model_data_config
from timm.models._hub import save_for_hf
from torch import nn

from lightning_freq import InputError, analyze, evaluate, load_classifier, load_config
from lightning_freq.data.transforms import CenterCrop
from lightning_freq.models.config import ModelConfig
from lightning_freq.models.load import classifier_to_train
from tests.models.networks import UNCHANGED, images, own_network, pasted

MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
INPUTS = {
    "model.normalisation=none": lambda pixels: pixels,
    "model.normalisation=imagenet": lambda pixels: (pixels - MEAN) / STD,
    "model.normalisation=published": lambda pixels: 2 * pixels - 1,
    "model.mean=0.25 model.std=0.25": lambda pixels: 4 * pixels - 1,
}


def timm_folder(outputs=3, without=(), **published):
    network = timm.create_model("test_resnet", num_classes=outputs).eval()
    network.pretrained_cfg |= {"input_size": (3, 32, 32), "std": (0.25,) * 3, **published}
    save_for_hf(network, "saved", safe_serialization=True)
    config = json.loads(Path("saved/config.json").read_text())
    for key in without:
        del config["pretrained_cfg"][key]
    Path("saved/config.json").write_text(json.dumps(config))
    return network


def transformers_folder(processor):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    network = transformers.ResNetForImageClassification(config).eval()
    network.save_pretrained("saved")
    processor.save_pretrained("saved")
    return network


def unrecorded(kind):
    """A network, the settings that name it, and the number of choices for its normalisation."""
    network = own_network()
    if kind == "factory":
        source = Path("net.py").read_text() + "\ndef mine():\n    import torch\n    net = Net()\n"
        source += "    net.load_state_dict(torch.load('w.pth'))\n    return net\n"
        Path("net.py").write_text(source)
        settings, count = ["model.name=net.py:mine"], 3
    elif kind == "exported":
        torch.jit.trace(network.features.append(nn.Flatten()), images()).save("net.pt")
        network, settings, count = network.features, ["model.name=exported:net.pt"], 3
    elif kind == "folder":
        network = timm_folder(without=["mean", "std"])
        settings, count = ["model.name=local-dir:saved"], 3
    else:
        name, count = ("net.py:Net", 3) if kind == "code" else ("test_resnet", 4)
        if kind == "timm":
            network = timm.create_model(name, num_classes=3).eval()
        settings = [f"model.name={name}", "model.checkpoint=w.pth"]
    torch.save(network.state_dict(), "w.pth")
    return network, [*settings, "data.size=16"], count


@pytest.mark.parametrize("kind", ["timm", "code", "factory", "exported", "folder"])
def test_a_normalisation_that_nothing_records_is_asked_for_and_each_choice_works(kind):
    network, settings, count = unrecorded(kind)
    model = load_config(*settings).model
    with pytest.raises(InputError, match="nothing records how") as refusal:
        load_classifier(*filter(None, (model.checkpoint, model.name)), size=16)
    found = pasted(refusal, *settings)
    assert len(found) == count
    for typed, classifier in found.items():
        torch.testing.assert_close(classifier(images()), network(INPUTS[typed](images())))


@pytest.mark.parametrize("name", ["torchvision:squeezenet1_1", "transformers:saved", "sprintnet_4"])
def test_no_architectures_name_settles_a_weight_files_normalisation(name):
    transformers_folder(transformers.ViTImageProcessor())
    torch.save(
        classifier_to_train(ModelConfig(name), "ab", 32, "full").backbone.state_dict(), "w.pt"
    )
    with pytest.raises(InputError, match="nothing records how"):
        load_classifier("w.pt", name, size=32)
    with pytest.raises(InputError, match="nothing records how"):
        classifier_to_train(ModelConfig(name, "w.pt"), "ab", 32, "full")
    tuned = classifier_to_train(ModelConfig(name, "w.pt", mean=0.1, std=0.2), "ab", 32, "full")
    assert (tuned.spec.mean, tuned.spec.std) == ((0.1,), (0.2,))


def test_half_a_normalisation_is_refused_and_a_fill_is_kept():
    torch.save(own_network().state_dict(), "w.pth")
    with pytest.raises(InputError, match="go together"):
        load_classifier("w.pth", "net.py:Net", size=16, mean=0.5)
    bare = load_classifier("w.pth", "net.py:Net", size=16, normalisation="none")
    assert bare.spec.fill_for() == pytest.approx(MEAN.flatten().tolist())
    chosen = load_classifier("w.pth", "net.py:Net", size=16, mean=0.5, std=1, fill=0.2)
    assert chosen.spec.fill_for() == (0.2,)


def test_training_from_random_weights_chooses_a_normalisation():
    def mean(**settings):
        return classifier_to_train(ModelConfig("test_resnet", **settings), "ab", 16, "full").mean

    torch.testing.assert_close(mean(), MEAN)
    assert mean(normalisation="published").item() == 0.5
    assert mean(normalisation="none").item() == 0


def test_a_run_keeps_its_own_normalisation_and_knows_its_file(trained):
    for settings in ({}, {"normalisation": "published"}):
        classifier = load_classifier(trained, **settings)
        torch.testing.assert_close(classifier.mean, MEAN)
    assert classifier.source == trained.resolve() / "checkpoints/last.ckpt"
    assert not classifier.trained_on_imagenet


def test_only_published_weights_are_taken_for_imagenets(resnet18):
    assert resnet18.trained_on_imagenet
    assert resnet18.spec.classes[0] == "n01440764"
    torch.save(timm_folder(outputs=1000).state_dict(), "w.pth")
    torch.save(torchvision.models.squeezenet1_1().state_dict(), "v.pth")
    for classifier in (
        load_classifier("local-dir:saved"),
        load_classifier("w.pth", "test_resnet", normalisation="published"),
        load_classifier("v.pth", "torchvision:squeezenet1_1", size=32, normalisation="published"),
    ):
        assert (classifier.spec.classes, classifier.trained_on_imagenet) == (None, False)
    start = ModelConfig("test_resnet", "w.pth", **UNCHANGED)
    tuned = classifier_to_train(start, resnet18.spec.classes, 32, "full")
    assert tuned.backbone.fc.weight.equal(torch.load("w.pth")["fc.weight"])


def test_published_weights_are_not_measured_under_a_random_head():
    timm_folder()
    with pytest.raises(InputError, match="head would be random"):
        load_classifier("local-dir:saved", args={"num_classes": 5})


def test_a_weight_file_of_googlenet_or_inception_needs_transform_input():
    options = {"num_classes": 3, "aux_logits": False, "init_weights": False}
    network = torchvision.models.googlenet(**options).eval()
    torch.save(network.state_dict(), "w.pth")
    with pytest.raises(InputError, match="transform_input"):
        load_classifier("w.pth", "torchvision:inception_v3", **UNCHANGED)
    with pytest.raises(InputError, match='"transform_input": True') as refusal:
        load_classifier("w.pth", "torchvision:googlenet", **UNCHANGED)
    settings = ["model.checkpoint=w.pth", "model.name=torchvision:googlenet", "data.size=16"]
    settings += ["model.normalisation=none", *(f"model.args.{k}={v}" for k, v in options.items())]
    for typed, classifier in pasted(refusal, *settings).items():
        network.transform_input = typed.endswith("true")
        assert classifier.backbone.transform_input == network.transform_input
        torch.testing.assert_close(classifier(images()), network(images()))


def photo():
    return Image.fromarray(np.random.default_rng(1).integers(0, 256, (90, 135, 3), dtype=np.uint8))


def input_of_backbone(classifier):
    seen = []
    classifier.backbone.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    classifier(CenterCrop.of(classifier.spec)(photo())[None] / 255)
    return seen[0][0]


SQUARE = {"height": 56, "width": 56}
PROCESSORS = {
    "MobileViT": {"size": {"shortest_edge": 64}, "crop_size": SQUARE},
    "Levit": {"size": {"shortest_edge": 56}, "crop_size": SQUARE},
    "PPLCNet": {"resize_short": 64, "crop_size": SQUARE},
    "ConvNext": {"size": {"shortest_edge": 56}},
    "PoolFormer": {"size": {"shortest_edge": 56}, "crop_size": SQUARE, "crop_pct": 0.875},
    "DeiT": {"size": {"height": 64, "width": 64}, "crop_size": SQUARE},
    "MobileNetV2": {"size": {"shortest_edge": 64}, "crop_size": SQUARE},
}


@pytest.mark.parametrize("family", PROCESSORS)
def test_a_transformers_backbone_gets_what_its_processor_would_give_it(family):
    if not hasattr(transformers, f"{family}ImageProcessor"):
        pytest.skip("not in this version of transformers")
    processor = getattr(transformers, f"{family}ImageProcessor")(**PROCESSORS[family])
    transformers_folder(processor)
    theirs = processor(photo(), return_tensors="pt")["pixel_values"][0]
    assert (input_of_backbone(load_classifier("transformers:saved")) - theirs).abs().mean() < 0.005


@pytest.mark.parametrize(
    "settings",
    [{"rescale_factor": 1 / 128}, {"size": {"height": 32, "width": 48}}, {"do_resize": False}],
)
def test_a_processor_that_does_something_else_is_refused(settings):
    transformers_folder(transformers.ViTImageProcessor(**settings))
    with pytest.raises(InputError, match="preprocessing that is not"):
        load_classifier("transformers:saved")


@pytest.mark.parametrize("published", [{"crop_pct": 0.8}, {"crop_pct": 1, "crop_mode": "squash"}])
def test_a_timm_folder_records_its_preprocessing(published):
    network = timm_folder(**published)
    theirs = create_transform(**resolve_model_data_config(network))(photo())
    assert (input_of_backbone(load_classifier("local-dir:saved")) - theirs).abs().mean() < 0.005


@pytest.mark.parametrize("published", [{"crop_mode": "border"}, {"crop_pct": 1.15}])
def test_a_timm_model_whose_images_are_padded_is_refused_but_can_be_fine_tuned(published):
    timm_folder(**published)
    with pytest.raises(InputError, match="preprocessing that is not"):
        load_classifier("local-dir:saved")
    config = ModelConfig("local-dir:saved", pretrained=True)
    assert classifier_to_train(config, "ab", 32, "full").spec.std == (0.25,) * 3


def test_a_grey_networks_l2_budget_is_spent_in_its_one_channel():
    source = (
        "from torch import nn\ndef Net(): return nn.Sequential(nn.Conv2d(1, 2, 8), nn.Flatten())"
    )
    Path("grey.py").write_text(source)
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(1, 2, 8), nn.Flatten()).requires_grad_(False)
    weight, eps = network[0].weight, 0.15
    weight -= weight.mean((1, 2, 3), keepdim=True)
    network[0].bias.zero_()
    torch.save(network.state_dict(), "w.pth")
    grey = torch.randint(64, 192, (60, 8, 8), dtype=torch.uint8)
    logits = network(grey[:, None] / 255)
    np.savez("grey.npz", images=grey.numpy(), labels=logits.argmax(1).numpy())
    # The network is linear, so each image's distance from the boundary is known.
    expected = (logits.diff().abs() / (weight[0] - weight[1]).norm() > eps).float().mean().item()

    attack = {"method": "apgd", "norm": "l2", "eps": eps, "bands": "full"}
    settings = ["model.name=grey.py:Net", "model.checkpoint=w.pth", "model.normalisation=none"]
    settings += ["data.path=grey.npz", "data.workers=0", "eval.bands=full"]
    rows = evaluate(load_config(*settings, *(f"attack.{k}={v}" for k, v in attack.items())))
    assert rows.query("attack == 'apgd'")["top1"].item() == pytest.approx(expected)
    found = analyze(network, "grey.npz", "full", attack=attack, normalisation="none", workers=0)
    assert found.attacked["top1"].iloc[0] == pytest.approx(expected)
