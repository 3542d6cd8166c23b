import os
from dataclasses import asdict
from pathlib import Path

import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from safetensors.torch import save_file

from lightning_freq import FPGD, InputError, load_classifier
from lightning_freq.data.transforms import CenterCrop
from lightning_freq.models.classifier import Classifier
from lightning_freq.models.config import ModelConfig
from lightning_freq.models.load import classifier_to_train, from_checkpoint
from lightning_freq.models.optimise import frozen_copy
from lightning_freq.models.providers.timm import create_backbone, describe


def test_mobilenetv1_has_the_papers_size_and_takes_any_width():
    def size(name):
        return sum(weight.numel() for weight in create_backbone(name).parameters())

    assert size("mobilenetv1_100") == 4_231_976
    assert size("mobilenetv1_050") == 1_331_592


@pytest.mark.parametrize(
    "name",
    [
        *("mobilenetv1_025", "test_resnet", "mobilenetv3_small_050", "test_efficientnet"),
        *("vit_tiny_patch16_224", "swin_tiny_patch4_window7_224"),
    ],
)
def test_each_family_can_be_frozen_without_change_and_attacked(name):
    torch.manual_seed(0)
    shallow = {"vit": {"depth": 2}, "swin": {"depths": (2, 2), "embed_dim": 24}}
    args = shallow.get(name.partition("_")[0])
    backbone = create_backbone(name, outputs=5, size=64, args=args)
    images = torch.rand(4, 3, 64, 64)
    model = Classifier(backbone, describe(name, backbone, 64))
    with torch.no_grad():
        for _ in range(3):
            model(images)
    frozen = frozen_copy(model)
    assert model.training
    torch.testing.assert_close(frozen(images), model.eval()(images), atol=1e-4, rtol=1e-3)
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in frozen.modules())
    assert FPGD("lp10", steps=1)(frozen, images, torch.arange(4)).audit.linf.min() > 0


@pytest.mark.parametrize("form", ["plain.pt", "wrapped.pth", "weights.safetensors"])
def test_a_weights_file_gives_timms_own_logits(form):
    original = timm.create_model("test_vit", num_classes=7).eval()
    weights = original.state_dict()
    if form == "wrapped.pth":
        weights = {"epoch": 3, "state_dict": {f"module.{k}": v for k, v in weights.items()}}
    (save_file if form.endswith("safetensors") else torch.save)(weights, form)
    images = torch.rand(2, 3, 160, 160)
    # This architecture's config normalises with 0.5, not with ImageNet's values.
    torch.testing.assert_close(
        load_classifier(form, "test_vit", normalisation="published")(images),
        original(2 * images - 1),
    )


def test_weights_of_another_architecture_are_refused():
    torch.save(timm.create_model("test_resnet").state_dict(), "weights.pt")
    with pytest.raises(InputError, match='does not fit "resnet18"'):
        load_classifier("weights.pt", "resnet18")
    with pytest.raises(InputError, match=r"model\.name"):
        load_classifier("weights.pt")


def test_a_file_that_would_run_code_is_refused():
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"state_dict": Payload()}, "weights.pt")
    with pytest.raises(InputError, match="not safe"):
        load_classifier("weights.pt", "resnet18")
    assert not Path("ran").exists()


def test_a_mistyped_model_gets_the_nearest_name():
    with pytest.raises(InputError, match='Did you mean "resnet18"'):
        load_classifier("resnt18")


def save_vit():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32}
    original = transformers.ViTForImageClassification(transformers.ViTConfig(**sizes)).eval()
    original.save_pretrained("vit")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained("vit")
    return original


def test_a_transformers_model_is_preprocessed_as_its_processor_does():
    original, processor = save_vit(), transformers.ViTImageProcessor.from_pretrained("vit")
    image = Image.effect_mandelbrot((70, 45), (-2, -1, 1, 1), 50).convert("RGB")
    model = load_classifier("transformers:vit")
    ours = model(CenterCrop.of(model.spec)(image)[None] / 255)
    theirs = original(**processor(image, return_tensors="pt")).logits
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)


def saved(classifier):
    return {"model": asdict(classifier.spec), "state_dict": classifier.backbone.state_dict()}


@pytest.mark.parametrize("pretrained", [False, True])
def test_a_transformers_model_can_be_trained_and_rebuilt(pretrained):
    original = save_vit()
    config = ModelConfig("transformers:vit", pretrained=pretrained)
    new = classifier_to_train(config, "abc", 32, "full")
    assert (
        new.backbone.vit.embeddings.cls_token.equal(original.vit.embeddings.cls_token) == pretrained
    )
    pixels = torch.rand(2, 3, 32, 32)
    assert from_checkpoint(saved(new)).eval()(pixels).equal(new(pixels))


def test_a_repositorys_own_code_is_not_run():
    Path("vit").mkdir()
    Path("vit/theirs.py").write_text("open('ran', 'w')")
    Path("vit/config.json").write_text(
        '{"model_type": "x", "auto_map": {"AutoConfig": "theirs.C"}}'
    )
    with pytest.raises(InputError, match="custom code"):
        load_classifier("transformers:vit")
    assert not Path("ran").exists()


def test_torchvisions_weights_give_its_own_logits_and_preprocessing(monkeypatch):
    name = "squeezenet1_1"
    original = torchvision.models.get_model(name).eval()
    published = torchvision.models.get_model_weights(name).DEFAULT
    monkeypatch.setenv("TORCH_HOME", os.getcwd())
    Path("hub/checkpoints").mkdir(parents=True)
    torch.save(original.state_dict(), Path("hub/checkpoints") / Path(published.url).name)
    image = Image.effect_mandelbrot((300, 280), (-2, -1, 1, 1), 50).convert("RGB")
    model = load_classifier(f"torchvision:{name}")
    ours = model(CenterCrop.of(model.spec)(image)[None] / 255)
    torch.testing.assert_close(
        ours, original(published.transforms()(image)[None]), atol=1e-3, rtol=0
    )
    assert model.spec.classes[0] == "n01440764"

    tuned = classifier_to_train(ModelConfig(model.spec.name, pretrained=True), "abc", 64, "full")
    assert tuned.backbone.features[0].weight.equal(original.features[0].weight)
    torch.save(tuned.backbone.state_dict(), "tuned.pt")
    pixels = torch.rand(2, 3, 64, 64)
    assert load_classifier("tuned.pt", model.spec.name, size=64, normalisation="published")(
        pixels
    ).equal(tuned(pixels))


def test_torchvision_takes_its_number_of_classes_as_an_argument():
    torch.save(torchvision.models.squeezenet1_1(num_classes=3).state_dict(), "mine.pt")
    args = {"num_classes": 3}
    loaded = load_classifier(
        "mine.pt", "torchvision:squeezenet1_1", size=32, args=args, mean=0, std=1
    )
    assert loaded.spec.outputs == 3


@pytest.mark.parametrize("name", ["sprintnet_8", "sprintnet_patch4_8"])
def test_a_sprintnet_survives_freezing_and_takes_any_size(name):
    model = classifier_to_train(ModelConfig(name), "abc", 32, "full").train()
    model(torch.rand(4, 3, 32, 32))
    frozen = frozen_copy(from_checkpoint(saved(model)))
    for size in (8, 32, 45, 160):
        pixels = torch.rand(2, 3, size, size)
        torch.testing.assert_close(frozen(pixels), model.eval()(pixels))
