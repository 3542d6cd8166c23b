"""A user's own augmentations and objectives in a `BandModule`, under a stock Trainer."""

import itertools
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_freq import BandDataModule, BandModule, InputError
from lightning_freq.errors import RunError
from lightning_freq.training.user_objects import digest_of
from tests import reference, tiny

IMAGES, LABELS = tiny.labelled(tiny.network())
OWN_FILE = """
import torch
from pathlib import Path

Path("ran").touch()

def soften(share, num_classes):
    def augment(pixels, labels):
        return pixels, share * torch.nn.functional.one_hot(labels, num_classes)
    return augment

class Tempered(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(()))

    def forward(self, model, batch):
        return model.cross_entropy(self.scale * model(batch.inputs), batch.labels)

def bare(pixels, labels):
    return pixels, labels
"""


@pytest.fixture(autouse=True)
def _own_file(_own_folder):
    Path("my.py").write_text(OWN_FILE)


def fit(module, data=None, epochs=1, **options):
    trainer = Trainer(max_epochs=epochs, limit_val_batches=0, **tiny.QUIET)
    trainer.fit(module, data or DataLoader(TensorDataset(IMAGES, LABELS), 4), **options)
    return trainer


def usual(model, batch):
    return model.cross_entropy(model(batch.inputs), batch.labels)


@pytest.mark.parametrize("source", ["loader", "data module"])
def test_augmentations_run_in_order_and_before_the_filter(stripes, source):
    batches = []

    def square_in_place(pixels, labels):
        return pixels.square_(), labels

    def objective(model, batch):
        batches.append(batch)
        return usual(model, batch)

    augment = [square_in_place, lambda pixels, labels: (1 - pixels, labels), "my.py:soften:0.5"]
    module = BandModule(tiny.network(), "hp3", fill=0.4, augment=augment, objective=objective)
    fit(module, BandDataModule(stripes, batch_size=24) if source == "data module" else None)
    batch = batches[-1]
    for found, pixels in ((batch.inputs, 1 - batch.pixels**2), (batch.clean, batch.pixels)):
        assert abs(found.numpy() - reference.band_filter(pixels, "hp3", 0.4)).max() < 1e-5
    assert torch.equal(batch.labels, 0.5 * torch.eye(4)[batch.clean_labels])


def test_validation_is_not_augmented(stripes):
    module = BandModule(tiny.network(classes=3), augment="noise:full:1", lr=0)
    trainer = Trainer(max_epochs=1, **tiny.QUIET)
    trainer.fit(module, BandDataModule(stripes, batch_size=24))
    during = trainer.callback_metrics["val/loss"]
    plain = BandModule(tiny.network(classes=3))
    assert during == trainer.validate(plain, BandDataModule(stripes, batch_size=24))[0]["val/loss"]


def test_noise_outside_the_band_leaves_the_weights_all_but_unchanged(stripes):
    def trained(augment):
        module = BandModule(network := tiny.network(classes=3), "lp8", augment=augment, lr=5)
        fit(module, BandDataModule(stripes, batch_size=8))
        return network[0].weight

    plain = trained([])
    assert (trained("noise:hp8:0.5") - plain).norm() < 1e-6 * plain.norm()
    assert (trained("noise:lp8:0.5") - plain).norm() > 1e-3 * plain.norm()


def test_a_grey_network_is_augmented_in_its_one_channel(stripes):
    shapes = set()

    def objective(model, batch):
        shapes.update({batch.inputs.shape[1], batch.clean.shape[1]})
        return usual(model, batch)

    network = nn.Sequential(nn.Conv2d(1, 3, 32), nn.Flatten())
    fit(
        BandModule(network, augment="afa", objective=objective),
        BandDataModule(stripes, batch_size=24),
    )
    assert shapes == {1}


def test_each_term_is_logged_as_its_mean_with_the_accuracy():
    def objective(model, batch):
        return {"loss": 0 * usual(model, batch) + 2, "half": 0.5, "label": batch.labels}

    logged = fit(BandModule(tiny.network(), objective=objective, lr=0)).callback_metrics
    found = [logged[f"train/{name}"] for name in ("loss", "half", "label", "top1")]
    assert found == [2, 0.5, LABELS.float().mean(), 1]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda x, y: x, "expected \\(pixels, labels\\)"),
        (lambda x, y: (x[..., 1:], y), "shape \\(4, 3, 16, 15\\).*shape \\(4, 3, 16, 16\\)"),
        (lambda x, y: (x.double(), y), "float64"),
        (lambda x, y: ((255 * x).byte(), y), "uint8"),
        (lambda x, y: (x, y.float()), "4 class numbers in int64, or 4×4 probabilities"),
        (lambda x, y: (x, torch.eye(5)[y]), "shape \\(4, 5\\)"),
    ],
)
def test_a_wrong_result_names_the_augmentation(result, message):
    def mine(pixels, labels):
        return result(pixels, labels)

    with pytest.raises(InputError, match=f'the augmentation "mine" returned .*{message}'):
        fit(BandModule(tiny.network(), augment=["apr", mine]))


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda loss: None, "NoneType"),
        (lambda loss: loss.repeat(4), "Take the mean"),
        (lambda loss: loss.detach(), "do not detach"),
        (lambda loss: {"total": loss}, 'expected "loss"'),
        (lambda loss: {"loss": loss, "map": torch.ones(2, 2)}, 'term "map"'),
        (lambda loss: {"loss": loss, "lr": 1}, "logs itself"),
    ],
)
def test_a_wrong_result_names_the_objective(result, message):
    def mine(model, batch):
        return result(usual(model, batch))

    with pytest.raises(InputError, match=f'the objective "mine" .*{message}'):
        fit(BandModule(tiny.network(), objective=mine))


def test_a_loss_that_is_not_finite_names_the_users_function():
    def broken(pixels, labels):
        return (pixels - 1).sqrt(), labels

    with pytest.raises(RunError, match='NaN by step 2, with the augmentation "broken"'):
        fit(BandModule(tiny.network(), augment=broken))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"augment": "my.py:bare"}, "a function that returns the augmentation"),
        ({"augment": nn.Identity}, "an instance of a class"),
        ({"objective": "my.py:Tempered"}, "num_classes=4"),
        ({"objective": "paired", "adversarial": {"method": "fpgd"}}, "itself an objective"),
    ],
)
def test_an_idea_that_cannot_be_built_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        fit(BandModule(tiny.network(), **options))


def test_weights_that_would_not_be_trained_are_refused():
    head = nn.Linear(4, 4)
    with pytest.raises(InputError, match='weights in "head"'):
        fit(BandModule(tiny.network(), objective=lambda m, batch: head(m(batch.inputs)).mean()))


def test_a_step_that_leaves_the_objective_out_is_refused():
    class Own(BandModule):
        def training_step(self, batch, index):
            return self(self.training_batch(batch).inputs).mean()

    assert fit(Own(tiny.network(), augment="apr")).callback_metrics["train/loss"].isfinite()
    with pytest.raises(InputError, match='Own does not use the objective "paired"'):
        fit(Own(tiny.network(), objective="paired"))


def test_an_objectives_weights_are_trained_and_saved_beside_the_backbones():
    options = {"objective": "my.py:Tempered", "num_classes": 4, "lr": 20, "ema_decay": 0.5}
    module = BandModule(network := tiny.network(), **options)
    fit(module).save_checkpoint("own.ckpt")
    scale = module.ideas.objective.function.scale
    assert scale != 1
    assert torch.load("own.ckpt")["state_dict"].keys() == network.state_dict().keys()
    loaded = BandModule.load_from_checkpoint("own.ckpt", model=tiny.network(1), **options)
    assert loaded.ideas.objective.function.scale == scale


@pytest.mark.parametrize("own", ["my.py:soften:1.0", lambda pixels, labels: (pixels, labels)])
def test_a_checkpoint_runs_no_code_that_it_names_and_is_not_trained_on_without_it(own):
    fit(BandModule(tiny.network(), augment=["apr", own])).save_checkpoint("own.ckpt")
    Path("ran").unlink(missing_ok=True)
    load = partial(BandModule.load_from_checkpoint, "own.ckpt", model=tiny.network())
    loader = DataLoader(TensorDataset(IMAGES, LABELS), 4)
    assert Trainer(**tiny.QUIET).validate(load(), loader)[0]["val/top1"] > 0.5
    with pytest.raises(InputError, match="give augment=… to load_from_checkpoint"):
        fit(load())
    assert not Path("ran").exists()
    assert fit(load(augment=["apr", own])).global_step == 2


class Counting:
    def __init__(self):
        self.calls = 0

    def __call__(self, model, batch):
        self.calls += 1
        return {"loss": usual(model, batch), "calls": self.calls}


class CountingModule(nn.Module):
    calls = 0
    forward = Counting.__call__


class WithStateDict:
    def __init__(self):
        self.counts = np.zeros(1)

    def __call__(self, model, batch):
        self.counts += 1
        return {"loss": usual(model, batch), "calls": self.counts[0]}

    def state_dict(self):
        return {"counts": self.counts.tolist()}

    def load_state_dict(self, state):
        self.counts = np.array(state["counts"])


def counting_closure():
    calls = torch.zeros(())

    def objective(model, batch):
        return {"loss": usual(model, batch), "calls": calls.add_(1).clone()}

    return objective


@pytest.mark.parametrize("make", [Counting, CountingModule, WithStateDict, counting_closure])
def test_what_an_idea_changes_is_resumed(make):
    fit(BandModule(tiny.network(), objective=make())).save_checkpoint("own.ckpt")
    trainer = fit(BandModule(tiny.network(), objective=make()), epochs=2, ckpt_path="own.ckpt")
    assert trainer.callback_metrics["train/calls"] == (3 + 4) / 2


@pytest.mark.parametrize("make", [np.random.default_rng, itertools.count])
def test_state_that_no_checkpoint_can_hold_is_not_resumed(make):
    source = make(0)

    def augment(pixels, labels):
        return pixels + (source.random() if hasattr(source, "random") else next(source)), labels

    fit(BandModule(tiny.network(), augment=augment)).save_checkpoint("own.ckpt")
    with pytest.raises(InputError, match='"augment" changes "source" as it runs'):
        fit(BandModule(tiny.network(), augment=augment), epochs=2, ckpt_path="own.ckpt")


NOTEBOOK = """
import torch
from functools import partial
from torchvision.transforms import v2
LEVEL = 1
def helper(x):
    return x + 2
class Mix(torch.nn.Module):
    power = 3
    def __init__(self, share):
        super().__init__()
        self.share, self.other = share, v2.MixUp(alpha=4)
    def forward(self, x, y, extra=5):
        return [helper(one) * LEVEL for one in x], y
idea = partial(Mix(6), extra=7)
"""


def test_a_callables_digest_follows_its_code_its_helpers_and_its_values_and_not_its_comments():
    def digest(code):
        exec(code, cell := {"__name__": "notebook"})
        return digest_of(cell["idea"])

    first = digest(NOTEBOOK)
    assert digest("# A remark.\n" + NOTEBOOK) == first
    for old, new in [("* LEVEL", "/ LEVEL"), *((digit, "9") for digit in "134567"), ("+ 2", "+ 9")]:
        assert digest(NOTEBOOK.replace(old, new)) != first, old
