import argparse
import collections
import os
import warnings
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import timm
import torch
from lightning.pytorch.callbacks import WeightAveraging
from omegaconf import OmegaConf
from timm.utils import CheckpointSaver, ModelEmaV3
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader, TensorDataset

from lightning_freq import InputError, ResultWarning, load_classifier
from lightning_freq.store.checkpoints import VERSION_KEY
from tests.models.networks import UNCHANGED, images, own_network, pasted


def load(content, name="net.py:Net", **options):
    torch.save(content, "weights.pt")
    return load_classifier("weights.pt", name, **UNCHANGED, **options)


def choices_for(content, name="net.py:Net"):
    with pytest.raises(InputError) as refusal:
        load(content, name)
    settings = ("model.checkpoint=weights.pt", f"model.name={name}", "model.normalisation=none")
    return pasted(refusal, *settings, "data.size=16")


def assert_same(classifier, network, size=16):
    torch.testing.assert_close(classifier(images(size=size)), network.eval()(images(size=size)))


def under(prefix, network):
    return {prefix + key: value for key, value in network.state_dict().items()}


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def clutter():
    return {
        "args": argparse.Namespace(lr=0.1, out=Path("runs")),
        "best": np.float64(0.9),
        "avg_loss": [0.5, 0.4],
        "history": [np.arange(3), collections.deque([1]), collections.defaultdict(list, a=[1])],
        "config": OmegaConf.create({"a": [1, {"b": 2}]}),
        "rng": torch.get_rng_state(),
        "payload": Payload(),
    }


FORMS = {
    "net": lambda net: {"net": under("module.", net), "acc": 91.2},
    "compiled in DDP": lambda net: {"model": under("module._orig_mod.", net)},
    "partly compiled": lambda net: {
        key.replace("features.", "features._orig_mod."): value
        for key, value in net.state_dict().items()
    },
    "partly parallel": lambda net: {
        key.replace("features.", "features.module."): value
        for key, value in net.state_dict().items()
    },
    "in a tuple": lambda net: (net.state_dict(), {"state": {}, "param_groups": []}, 9),
    "with a loss": lambda net: under("model.", net) | {"criterion.weight": torch.ones(3)},
    "AveragedModel": lambda net: AveragedModel(net).state_dict(),
    "nested": lambda net: {"state": {"G": dict(net.state_dict(keep_vars=True))}},
    "cluttered": lambda net: clutter() | {"weights": net.state_dict()},
    "the same twice": lambda net: {"a": net.state_dict(), "b": net.state_dict()},
}


@pytest.mark.parametrize("as_zip", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_weights_are_found_however_they_are_wrapped(form, as_zip):
    network = own_network(num_classes=5)
    torch.save(FORMS[form](network), "weights.th", _use_new_zipfile_serialization=as_zip)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ResultWarning)
        assert_same(load_classifier("weights.th", "net.py:Net", **UNCHANGED), network)
    assert not Path("ran").exists()


@pytest.mark.parametrize("options", [{"pickle_protocol": 4}, {"_use_new_zipfile_serialization": 0}])
def test_a_module_that_was_saved_whole_gives_its_weights(options):
    network = timm.create_model("test_resnet", num_classes=3)
    torch.save({"model": network, **clutter()}, "whole.pt", **options)
    assert_same(load_classifier("whole.pt", "test_resnet", **UNCHANGED), network)
    assert not Path("ran").exists()


def test_half_precision_weights_run_in_single():
    network = own_network().half()
    assert_same(load(network.state_dict()), network.float())


def test_timms_checkpoint_records_its_normalisation_and_leaves_the_weights_to_choose():
    plain, other = (timm.create_model("test_resnet", num_classes=3).eval() for _ in range(2))
    optimizer, file = torch.optim.SGD(plain.parameters(), 0.1), "model_best.pth.tar"
    arguments = argparse.Namespace(model="a", mean=[0.5] * 3, std=[0.25] * 3)
    CheckpointSaver(plain, optimizer, arguments, ModelEmaV3(other)).save_checkpoint(0, 1.0)
    with pytest.raises(InputError, match="several sets") as refusal:
        load_classifier(file, "test_resnet")
    found = pasted(refusal, f"model.checkpoint={file}", "model.name=test_resnet")
    for key, network in (("state_dict", plain), ("state_dict_ema", other)):
        ours = found[f"model.weights={key}"](images())
        torch.testing.assert_close(ours, network((images() - 0.5) / 0.25))

    arguments.mean = arguments.std = None
    CheckpointSaver(plain, optimizer, arguments, checkpoint_prefix="b").save_checkpoint(0, 1.0)
    with pytest.raises(InputError, match="normalised"):
        load_classifier(file, "test_resnet")


def test_lightnings_checkpoint_gives_its_averaged_weights():
    class Module(L.LightningModule):
        def __init__(self, options):
            super().__init__()
            self.save_hyperparameters()
            self.net = own_network().train()

        def training_step(self, batch):
            return self.net(batch[0]).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    module = Module(Path("elsewhere"))
    trainer = L.Trainer(max_epochs=1, callbacks=WeightAveraging(), logger=False, accelerator="cpu")
    trainer.fit(module, DataLoader(TensorDataset(images(8)), 2))
    file = trainer.checkpoint_callback.best_model_path
    assert_same(load_classifier(file, "net.py:Net", **UNCHANGED), module.net)
    last = load_classifier(file, "net.py:Net", weights="current_model_state", **UNCHANGED)
    assert not torch.equal(last.backbone.head.weight, module.net.head.weight)


def test_a_student_and_a_teacher_are_left_to_the_user():
    student, teacher = own_network(0), own_network(1)
    content = {"state_dict": under("student.", student) | under("teacher.", teacher)}
    with pytest.raises(InputError, match=r"model\.weights=state_dict\.student"):
        load(content)
    assert_same(load(content, weights="teacher"), teacher)
    with pytest.raises(InputError, match=r'are "state_dict\.student", "state_dict\.teacher"'):
        load(content, weights="ema")


def test_a_network_may_hold_its_own_average():
    plain, average = own_network(0), own_network(1)
    content = {"state_dict": plain.state_dict() | under("ema.module.", average)}
    found = choices_for(content)
    assert_same(found["model.weights=state_dict.ema"], average)
    assert_same(found["model.weights=state_dict"], plain)
    assert_same(choices_for(content["state_dict"])["model.weights=."], plain)


def test_tensors_outside_the_network_are_left_out_only_when_the_user_says_so():
    network = own_network()
    content = {"state_dict": under("net.", network) | {"normalise.mean": torch.ones(3)}}
    with pytest.raises(InputError, match=r'"normalise\.mean".*FILE\.py:FACTORY'):
        load(content, weights="state_dict")
    assert_same(choices_for(content)["model.weights=state_dict.net"], network)


def test_an_average_in_a_callback_or_an_optimiser_is_named_but_adams_is_not():
    network = own_network()
    shadows, plain = tuple(network.parameters()), {"state_dict": network.state_dict()}
    for more in (
        {"callbacks": {"Mine": {"ema": shadows}}},
        {"optimizers": [{"ema": shadows}]},
        {"ema": {"decay": 0.9, "shadow_params": shadows}},
    ):
        with pytest.warns(ResultWarning, match='"ema", which is not a whole state dict'):
            load(plain | more)
    with warnings.catch_warnings(action="error", category=ResultWarning):
        load(plain | {"moments": [{"exp_avg": shadows[0]}]})


def test_a_misfit_shows_both_sides_and_the_setting():
    wide = own_network(width=6)
    with pytest.raises(InputError, match=r"6×3×3×3 in the file and 4×3×3×3 in the .*model\.args"):
        load(wide.state_dict())
    assert_same(load(wide.state_dict(), args={"width": 6}), wide)
    renamed = {key.replace("head", "fc"): value for key, value in wide.state_dict().items()}
    with pytest.raises(InputError, match=r'file has "fc\.weight".*network has "head\.weight"'):
        load(renamed)
    with pytest.raises(InputError, match=r'only the file has "deeper\.weight"'):
        load(own_network().state_dict() | {"deeper.weight": torch.ones(1)})


def test_a_binary_head_is_refused_with_the_way_out():
    with pytest.raises(InputError, match=r"one output.*\(0, z\)"):
        load(timm.create_model("test_resnet", num_classes=1).state_dict(), "test_resnet")


@pytest.mark.parametrize("size", [32, 96, 240])
def test_a_vits_training_size_is_read_from_its_weights(size):
    network = timm.create_model("test_vit", num_classes=3, img_size=size)
    classifier = load(network.state_dict(), "test_vit")
    assert classifier.spec.size == size
    assert_same(classifier, network, size)
    resized = load(network.state_dict(), "test_vit", size=64)
    network.set_input_size((64, 64))
    assert_same(resized, network, 64)


def test_a_grey_network_is_given_the_grey_image():
    grey = images(channels=1)
    timms = timm.create_model("test_resnet", num_classes=3, in_chans=1).eval()
    own = own_network(channels=1)
    for network, classifier in (
        (timms, load(timms.state_dict(), "test_resnet")),
        (own, load(own.state_dict(), args={"channels": 1})),
    ):
        torch.testing.assert_close(classifier(grey.expand(-1, 3, -1, -1)), network(grey))


def test_an_old_checkpoint_is_upgraded_also_when_it_holds_python_objects():
    spec = {"name": "net.py:Net", "outputs": 10, "classes": None, "size": 16, "crop_pct": 1.0}
    spec |= {"mean": (0.0,) * 3, "std": (1.0,) * 3, "interpolation": "bilinear"}
    old = {VERSION_KEY: 2, "model": spec, "state_dict": own_network().state_dict()}
    for content in (old, old | clutter()):
        assert load(content).spec.fill_for() == (0, 0, 0)


def test_a_damaged_file_is_called_so():
    torch.save(clutter() | {"net": nn.Linear(99, 99).state_dict()}, "weights.pt")
    Path("weights.pt").write_bytes(Path("weights.pt").read_bytes()[:9000])
    with pytest.raises(InputError, match="damaged"):
        load_classifier("weights.pt", "resnet18")
