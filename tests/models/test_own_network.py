import shutil
import sys
import warnings
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import timm
import torch
from timm.layers import StdConv2d
from torch import nn

from lightning_freq import (
    FPGD,
    InputError,
    ResultWarning,
    evaluate,
    load_classifier,
    load_config,
    train,
)
from lightning_freq.commands.inputs import prepare_model
from lightning_freq.models.classifier import Classifier, ModelSpec
from lightning_freq.models.config import ModelConfig
from lightning_freq.models.load import classifier_to_train, fingerprint, from_checkpoint
from lightning_freq.models.optimise import frozen_copy
from lightning_freq.models.user_code import Factory
from lightning_freq.parsing import Setting
from lightning_freq.studies.definition import load_study
from tests import tiny
from tests.models.networks import UNCHANGED, images, own_file, own_network, pasted

SPEC = ModelSpec("Net", 10, None, 16, (0.0,) * 3, (1.0,) * 3, 1.0, "bilinear")


def edit(path, old="nn.ReLU()", new="nn.Tanh()"):
    Path(path).write_text(Path(path).read_text().replace(old, new))


def test_a_users_network_is_trained_and_only_runs_again_when_named(stripes):
    own_file("code")
    settings = [*tiny.settings(stripes, "run"), "model.name=code/net.py:Net", "model.args.width=6"]
    settings += ["train.epochs=1", "eval.bands=lp4"]
    train(load_config(*settings))
    Path("imported").unlink()
    for use in (
        lambda: load_classifier("run"),
        lambda: evaluate(load_config("model.checkpoint=run")),
        lambda: evaluate(load_config("out=new", files=["run/config.yaml"])),
        lambda: train(load_config("out=new", files=["run/config.yaml"])),
        lambda: train(load_config(f"data.path={stripes}", "model.checkpoint=run")),
    ):
        with pytest.raises(InputError, match=r"add model\.name=code/net\.py:Net"):
            use()
    assert not Path("imported").exists()

    shutil.move("code", "moved")
    named = "model.name=moved/net.py:Net"
    with warnings.catch_warnings():
        warnings.simplefilter("error", ResultWarning)
        found = prepare_model(load_config("model.checkpoint=run", named), torch.device("cpu"))
    network = own_network(num_classes=3, width=6)
    network.load_state_dict(tiny.weights("run"))
    torch.testing.assert_close(found(images()), network((images() - found.mean) / found.std))
    train(load_config(named, files=["run/config.yaml"]))

    edit("moved/net.py")
    with pytest.raises(InputError, match="source code was"):
        train(load_config(*settings, named))
    with pytest.raises(InputError, match="not the same code") as refusal:
        load_classifier("run", "moved/net.py:Net")
    (edited,) = pasted(refusal, "model.checkpoint=run", named).values()
    assert isinstance(edited.backbone.features[2], nn.Tanh)


@pytest.mark.parametrize("name", ["net.py:Net", "exported:net.pt"])
def test_a_checkpoint_cannot_name_code(name):
    torch.jit.script(network := own_network()).save("net.pt")
    checkpoint = {"model": asdict(replace(SPEC, name=name)), "state_dict": network.state_dict()}
    with pytest.raises(InputError, match=f"add model.name={name}"):
        from_checkpoint(checkpoint)
    assert not Path("imported").exists()


def test_a_network_that_only_its_script_builds_is_filled_or_named():
    network = own_network(0)
    checkpoint = {"model": asdict(SPEC), "state_dict": network.state_dict()}
    with pytest.raises(InputError, match=r'"Net", which cannot be built.*FILE\.py:FACTORY'):
        from_checkpoint(checkpoint)
    for source in (own_network(1), "net.py:Net"):
        assert from_checkpoint(checkpoint, source).eval()(images()).equal(network(images()))


def test_a_study_names_the_code_for_its_evaluations_and_keeps_its_arguments_types(stripes):
    Path("mine.yaml").write_text(
        "study: {widths: [4]}\nruns:\n"
        "  fit:\n    each: widths\n    train:\n      model.name: net.py:Net\n"
        '      model.args: {width: "{item}", tag: "07", depths: [[1], "{item}"]}\n'
        "  test: {model: fit, eval: {}}"
    )
    data = Setting("data.path", str(stripes))
    fit, test = (load_config(*run.arguments) for run in load_study("mine.yaml", [], [data]).runs)
    assert fit.model.args == {"width": 4, "tag": "07", "depths": [[1], 4]}
    assert test.model.name == "net.py:Net"
    Path("theirs").mkdir()
    Path("theirs/run.json").touch()
    Path("theirs/config.yaml").write_text("model.name: other.py:Net")
    with pytest.raises(InputError, match=r"add model\.name=other\.py:Net"):
        load_study("band-retraining", ["theirs/config.yaml"], [data])


def write_project(folder):
    files = {
        "nets/__init__.py": "",
        "nets/main.py": "from .parts import head\ndef make(): return head()",
        "nets/parts.py": "from torch import nn\nimport sizes\n"
        "def head(): return nn.Sequential(nn.Flatten(), nn.Linear(768, sizes.CLASSES))",
        "sizes.py": "CLASSES = 3",
        "unrelated.py": "",
    }
    (Path(folder) / "nets").mkdir(parents=True)
    for name, text in files.items():
        (Path(folder) / name).write_text(text)
    return ModelConfig(f"{folder}/nets/main.py:make")


def test_an_edit_to_an_imported_module_is_a_new_model_and_a_move_is_not():
    config, path = write_project("first"), list(sys.path)
    before = fingerprint(config)
    assert before == fingerprint(write_project("second"))
    assert before != fingerprint(replace(config, args={"width": 2}))
    Path("first/unrelated.py").write_text("pass")
    assert before == fingerprint(config)
    assert load_classifier(config.name, size=16, **UNCHANGED).spec.outputs == 3
    edit("first/sizes.py", "3", "4")
    assert before != fingerprint(config)
    assert load_classifier(config.name, size=16, **UNCHANGED).spec.outputs == 4
    assert sys.path == path


def test_a_loaded_models_spec_covers_the_code():
    torch.save(own_network().state_dict(), "weights.pt")
    fingerprint(ModelConfig("net.py:Net", "weights.pt"))
    assert not Path("imported").exists()

    def code():
        return load_classifier("weights.pt", "net.py:Net", size=16, **UNCHANGED).spec.code

    first, again = code(), code()
    edit("net.py")
    assert first == again != code()


def test_a_factory_takes_arguments_after_its_name_and_those_offered_that_it_has():
    Path("ideas.py").write_text("def Mix(rate, on=False, classes=0): return rate, on, classes")
    factory = Factory("ideas.py:Mix:0.2:true", "augmentation")
    assert factory.build(offered={"classes": 3, "size": 8}) == (0.2, True, 3)
    with pytest.raises(InputError, match=r"augmentation .*'rate'.*after a colon"):
        Factory("ideas.py:Mix", "augmentation").build()


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("net.py", {}, "net.py:Net"),
        ("other.py:Net", {}, "no file other.py"),
        ("net.py:net", {}, 'Did you mean "Net"'),
        ("net.py:Net", {"wdith": 2}, r"'wdith'.*Net\(num_classes=10, width=4"),
        ("net.py:broken", {}, r"net\.py, line \d+: ZeroDivisionError"),
        ("net.py:fixed", {}, "7 outputs, and the data has 2 classes"),
        ("net.py:Net", {"channels": 4}, "to have 4 channels"),
    ],
)
def test_a_fault_in_naming_or_in_the_code_is_explained(name, args, message):
    own_file()
    with pytest.raises(InputError, match=message):
        classifier_to_train(ModelConfig(name, args=args), ["a", "b"], 16, "full")


def test_a_script_that_seeds_itself_does_not_decide_the_runs_seed():
    edit(own_file(), "from torch import nn", "from torch import nn, manual_seed; manual_seed(1)")
    heads = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        heads.append(classifier_to_train(ModelConfig("net.py:Net"), "ab", 16, "full").backbone.head)
    assert heads[0].weight.equal(heads[1].weight)
    assert not heads[0].weight.equal(heads[2].weight)


def test_fine_tuning_keeps_the_body_under_a_new_head():
    torch.save((network := own_network(5)).state_dict(), "weights.pt")
    config = ModelConfig("net.py:Net", "weights.pt", **UNCHANGED)
    tuned = classifier_to_train(config, ["a", "b"], 16, "full").backbone
    assert tuned.head.out_features == 2
    assert tuned.features(images()).equal(network.features(images()))


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_any_backbone_is_wrapped_and_frozen_without_change(dtype, channels):
    network, pixels = own_network(channels=channels).to(dtype), images(channels=channels)
    expected = network(pixels.to(dtype))
    spec = replace(SPEC, mean=(0.0,) * channels, std=(1.0,) * channels, grey=channels == 1)
    frozen = frozen_copy(Classifier(network, spec))
    torch.testing.assert_close(frozen(pixels), expected.float())
    is_folded = not any(isinstance(layer, nn.BatchNorm2d) for layer in frozen.modules())
    assert is_folded == (dtype != torch.bfloat16)
    assert FPGD(steps=1)(frozen, pixels, expected.argmax(1)).audit.linf.min() > 0
    assert network(pixels.to(dtype)).equal(expected)
    assert all(weight.is_contiguous() and weight.requires_grad for weight in network.parameters())


def test_a_network_with_computed_weights_is_frozen():
    network = own_network()
    nn.utils.weight_norm(network.features[0])
    expected = network(images())
    torch.testing.assert_close(frozen_copy(Classifier(network, SPEC))(images()), expected)


class SharedOutput(nn.Module):
    """The convolution's output is used twice, so folding BatchNorm into it changes the logits."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = own_network().features[:2]

    def forward(self, images):
        features = self.conv(images)
        return (self.norm(features) + features).mean((2, 3))


def standardised_weights():
    network = own_network()
    network.features[0] = StdConv2d(3, 4, 3)
    return network


@pytest.mark.parametrize("make", [SharedOutput, standardised_weights])
def test_a_network_that_folding_would_change_is_frozen_unfolded(make):
    network = make().eval()
    frozen = frozen_copy(Classifier(network, SPEC))
    torch.testing.assert_close(frozen(images()), network(images()))


def export(network, how):
    example = (images(2),)
    if how == "traced":
        return torch.jit.trace(network, example, check_trace=False).save("net.pt")
    if how == "scripted":
        return torch.jit.script(network).save("net.pt")
    shapes = [{0: torch.export.Dim("batch", max=4)}] if how == "bounded" else None
    with open("net.pt", "wb") as file:
        return torch.export.save(torch.export.export(network, example, dynamic_shapes=shapes), file)


def plain_network():
    return nn.Sequential(own_network().features, nn.Flatten(), nn.Linear(16, 5)).eval()


@pytest.mark.parametrize("how", ["traced", "scripted", "fixed", "bounded"])
def test_an_exported_program_gives_the_networks_logits_and_gradients_at_any_batch_size(how):
    export(network := plain_network(), how)
    with pytest.raises(InputError, match=r"model\.name=exported:net\.pt"):
        load_classifier("net.pt", "resnet18")
    classifier = frozen_copy(load_classifier("exported:net.pt", **UNCHANGED))
    assert classifier.spec.size == (224 if how in ("traced", "scripted") else 16)
    for count in (1, 5):
        pixels = images(count).requires_grad_()
        ours, theirs = classifier(pixels), network(pixels)
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), pixels) for y in (ours, theirs)))


@pytest.mark.parametrize("how", ["traced", "fixed"])
def test_a_program_that_was_exported_while_training_is_refused(how):
    export(plain_network().train(), how)
    with pytest.raises(InputError, match="training mode"):
        load_classifier("exported:net.pt", **UNCHANGED)


def test_the_example_mobilenet_is_timms_with_other_starting_weights():
    name = f"{tiny.CHECKOUT}/examples/mobilenet.py:build"
    ours = load_classifier(name, size=32, mean=0.5, std=0.5, args={"width": 1, "num_classes": 10})
    network = ours.backbone.train()
    timms = timm.create_model("mobilenetv1_100", num_classes=10).train()
    pixels = torch.rand(8, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    assert (network.forward_features(pixels) > 0).float().mean() > 0.75
    assert (timms.forward_features(pixels) > 0).float().mean() < 0.6
    timms.load_state_dict(network.state_dict())
    expected = timms.forward_features(pixels)
    torch.testing.assert_close(network.forward_features(pixels), expected, atol=1e-2, rtol=0)
