"""Whatever stands between a data set and forward, the callback measures what validation does."""

import random
import warnings
from collections import namedtuple

import pytest
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    IterableDataset,
    SequentialSampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)

from lightning_freq import BandDataModule, BandFilter, BandModule, InputError
from tests.training.projects import (
    DATA,
    IMAGES,
    LABELS,
    MEAN,
    STD,
    Project,
    answers,
    assert_measured,
    callback,
    clean,
    loader,
    normalised,
    trainer,
)


class Stream(IterableDataset):
    """Sorted by class, or shuffled by a generator of its own."""

    def __init__(self, rows=range(32), shuffled=False):
        self.rows, self.random = sorted(rows, key=LABELS.__getitem__), random.Random(0)
        self.shuffled = shuffled

    def __iter__(self):
        rows = self.random.sample(self.rows, len(self.rows)) if self.shuffled else self.rows
        return (DATA[row] for row in rows)


class OpenedInWorkers(Dataset):
    rows = None

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return self.rows[index]


def open_rows(_):
    torch.utils.data.get_worker_info().dataset.rows = DATA


class Inverting(DataLoader):
    def __iter__(self):
        return ((1 - pixels, labels) for pixels, labels in super().__iter__())


def from_rows(rows):
    return default_collate([(row["image"], row["label"]) for row in rows])


def centred_on_batch(samples):
    pixels, labels = default_collate(samples)
    return pixels - pixels.mean(0) + 0.5, labels


def without_class_two(samples):
    return default_collate([sample for sample in samples if sample[1] != 2])


ROWS = [{"image": image, "label": label} for image, label in DATA]
LOADERS = {
    "sampler": lambda: loader(sampler=SubsetRandomSampler(range(20, 32))),
    "batch sampler": lambda: DataLoader(DATA, batch_sampler=[[3, 1], [30], [8, 9, 10]]),
    "drop_last": lambda: loader(batch_size=7, drop_last=True),
    "collate from dicts": lambda: loader(ROWS, collate_fn=from_rows),
    "collate sees the batch": lambda: loader(collate_fn=centred_on_batch),
    "collate drops images": lambda: loader(collate_fn=without_class_two),
    "no batching": lambda: loader(list(loader(batch_size=5)), None),
    "sampler of batches": lambda: loader(
        batch_size=None, sampler=BatchSampler(SequentialSampler(range(20)), 6, False)
    ),
    "iterable": lambda: loader(Stream()),
    "iterable that shuffles": lambda: loader(Stream(shuffled=True)),
    "worker_init_fn": lambda: loader(
        OpenedInWorkers(), num_workers=1, worker_init_fn=open_rows, persistent_workers=True
    ),
    "subclass": lambda: Inverting(DATA, 8),
    "list of one": lambda: [loader()],
}


@pytest.mark.parametrize("kind", LOADERS)
def test_it_measures_the_images_that_validation_sees(kind):
    module, bands = Project(), callback()
    trainer(bands).fit(module, loader(), LOADERS[kind]())
    assert all("at chance" in text for text in bands.records.info.warnings)
    assert_measured(bands, module.seen)


@pytest.mark.parametrize("kind", ["iterable", "iterable that shuffles", "collate from dicts"])
def test_a_subset_is_balanced_however_the_images_come(kind):
    bands = callback(limit=12, sweep_limit=8)
    trainer(bands).validate(Project(), LOADERS[kind](), verbose=False)
    counts = bands.records.frame().groupby(["band", "label"]).size()
    assert counts.tolist() == [3] * 4 + [2] * 4


def test_a_collate_function_changes_neither_the_subset_nor_its_ids():
    found = []
    for images in (loader(), LOADERS["collate from dicts"]()):
        trainer(bands := callback(limit=8)).validate(Project(), images, verbose=False)
        found.append(sorted(clean(bands)["image"]))
    assert found[0] == found[1]


Named = namedtuple("Named", "number picture label")
BATCHES = {
    "usual keys": (lambda x, y: {"id": 7, "label": y, "image": x}, ("image", "label")),
    "own keys": (lambda x, y: {"scan": x, "diagnosis": y, "path": "a"}, ("scan", "diagnosis")),
    "with an index": (lambda x, y: (x, y, 9), (0, 1)),
    "named tuple": (lambda x, y: Named(9, x, y), (1, 2)),
}


@pytest.mark.parametrize("kind", BATCHES)
def test_it_finds_images_and_labels_in_other_batches(kind):
    (make, (image, label)), module, bands = BATCHES[kind], Project(), callback()
    module.answer = lambda batch: (module(batch[image]), batch[label])
    trainer(bands).validate(module, loader([make(*sample) for sample in DATA]), verbose=False)
    assert_measured(bands, module.seen)


def hooked(base, hook):
    """A class whose hook inverts the images, and also flips them while training."""

    def change(self, batch, *_):
        return [(1 - batch[0]).flip(2) if self.trainer.training else 1 - batch[0], batch[1]]

    return type("Hooked", (base,), {hook: change})


class Data(LightningDataModule):
    def train_dataloader(self):
        return loader()

    val_dataloader = train_dataloader


@pytest.mark.parametrize("owner", ["module", "data"])
@pytest.mark.parametrize(
    "hook", ["on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"]
)
def test_batches_go_through_the_users_hooks_with_or_without_a_loop(owner, hook):
    module = (hooked(Project, hook) if owner == "module" else Project)()
    data = (hooked(Data, hook) if owner == "data" else Data)()
    trainer(without_loop := callback(), limit_val_batches=0).fit(module, data)
    trainer(in_loop := callback()).validate(module, data, verbose=False)
    assert_measured(without_loop, module.seen)
    assert_measured(in_loop, module.seen)


def test_bands_do_not_stack_on_a_training_filter():
    class Filtering(Project):
        def on_after_batch_transfer(self, batch, index):
            return BandFilter("lp3")(batch[0]), batch[1]

    trainer(bands := callback(band="lp3", bands=["full"])).validate(Filtering(), loader())
    assert_measured(bands, answers(Project()))
    filtered = loader(TensorDataset(BandFilter("lp3")(IMAGES), LABELS))
    with pytest.raises(InputError, match=r'(?s)filtered to lp3 already.*inputs="pixels"'):
        trainer(callback(band="lp3")).validate(Project(), filtered, verbose=False)
    module, bands = Project(), callback(band="lp3", bands=["full"], inputs="pixels")
    trainer(bands).validate(module, filtered, verbose=False)
    assert_measured(bands, module.seen)


def test_a_users_module_is_measured_on_a_band_data_module(stripes):
    module, bands = Project(), callback()
    module.answer = lambda batch: (module(batch.inputs), batch.labels)
    data = BandDataModule(stripes, "hp2", size=12, batch_size=5)
    trainer(bands, limit_val_batches=2).validate(module, data, verbose=False)
    rows = bands.records.frame().query("band == 'hp2'")
    assert sorted(rows["confidence"]) == pytest.approx(sorted(row[3] for row in module.seen))


def test_normalised_images_are_refused_until_mean_and_std_are_given():
    module, images = Project(), loader(TensorDataset(normalised(IMAGES), LABELS))
    with pytest.raises(InputError, match=r"(?s)look normalised.*mean=…, std=…"):
        trainer(callback()).fit(module, images, images)
    trainer(bands := callback(mean=MEAN, std=STD, bands=["hp3"])).fit(module, images, images)
    assert_measured(bands, module.seen)
    high = module(BandFilter("hp3")(normalised(IMAGES))).softmax(1).amax(1)
    rows = bands.records.frame().query("band == 'hp3'")
    assert sorted(rows["confidence"]) == pytest.approx(sorted(high.tolist()), abs=1e-5)


def test_what_forward_is_given_settles_bright_images_that_come_normalised():
    bright = 0.6 + IMAGES / 3
    for images, in_step in ((2 * bright - 1, lambda x: x), (bright, lambda x: 2 * x - 1)):
        module, bands = Project(), callback(mean=0.5, std=0.5)
        module.answer = lambda batch, m=module, f=in_step: (m(f(batch[0])), batch[1])
        trainer(bands).validate(module, loader(TensorDataset(images, LABELS)), verbose=False)
        assert_measured(bands, module.seen)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
@pytest.mark.parametrize("divides_in", ["step", "forward"])
def test_levels_up_to_255_reach_forward_as_the_step_gives_them(dtype, divides_in):
    module, bands = Project(), callback()
    if divides_in == "step":
        module.answer = lambda batch: (module(batch[0] / 255), batch[1])
    else:
        module.forward = lambda levels: module.net(levels / 255)
    images = loader(TensorDataset((IMAGES * 255).round().to(dtype), LABELS))
    trainer(bands).fit(module, images, images)
    assert_measured(bands, module.seen)


def test_among_several_loaders_the_user_chooses():
    module, bands = Project(), callback(1)
    loaders = {"all": loader(), "few": loader(sampler=range(5, 11))}
    with pytest.raises(InputError, match="2 loaders"):
        trainer(callback()).fit(module, loader(), loaders)
    trainer(bands).fit(module, loader(), CombinedLoader(loaders, "sequential"))
    assert_measured(bands, [row for row in module.seen if row[0] == 1])


class Noisy(TensorDataset):
    def __getitem__(self, index):
        return IMAGES[index] * random.random(), LABELS[index]


@pytest.mark.parametrize(
    "make",
    [
        lambda _: loader(Noisy(IMAGES)),
        lambda g: loader(sampler=WeightedRandomSampler([1] * 32, 9, generator=g)),
    ],
)
def test_with_a_random_loader_training_stays_the_same(make):
    weights, bands = [], callback()
    for callbacks in ([], [bands]):
        random.seed(0)
        module, generator = Project(), torch.Generator().manual_seed(0)
        training = loader(Noisy(IMAGES), shuffle=True, generator=generator)
        with warnings.catch_warnings(action="ignore"):
            trainer(*callbacks, max_epochs=2).fit(module, training, make(generator))
        weights.append(module.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        (None, "has no images"),
        (iter(loader()), "read only once"),
        (loader(IMAGES), "cannot tell the images and the labels"),
        (loader([{"a": x, "b": x, "c": y} for x, y in DATA]), '"a", "b", "c"'),
        (loader(TensorDataset(IMAGES, torch.rand(32, 4))), "soft, mixed"),
        (loader(TensorDataset(IMAGES, LABELS + 4)), "outputs are 0 to 3"),
        (loader(TensorDataset(IMAGES * 255, LABELS)), "nothing records how the input"),
        (loader(TensorDataset(IMAGES[..., :9], LABELS)), "cannot take pixels of shape"),
    ],
)
def test_what_cannot_be_measured_is_refused_before_the_first_step(images, cause):
    fitting = trainer(callback(images))
    with pytest.raises(InputError, match=cause):
        fitting.fit(Project(), loader())
    assert fitting.global_step == 0


def test_a_band_module_on_a_plain_loader_is_measured_through_its_own_band():
    module, bands = BandModule(Project().net, "hp2", mean=MEAN, std=STD, size=12), callback()
    own = trainer(bands).validate(module, loader(), verbose=False)[0]
    assert bands.records.info.band == "hp2"
    assert own["val/top1"] == bands.metrics["val/top1"]
    high = module(BandFilter("hp2", MEAN)(IMAGES)).softmax(1).amax(1)
    rows = bands.records.frame().query("band == 'hp2'")
    assert sorted(rows["confidence"]) == pytest.approx(sorted(high.tolist()), abs=1e-5)


@pytest.mark.parametrize("kind", ["sampler", "collate from dicts"])
def test_a_perturbation_of_two_images_finds_its_second_in_the_loader(kind):
    bands = callback(perturbations=["hybrid:3"])
    trainer(bands).validate(Project(), LOADERS[kind](), verbose=False)
    assert bands.results["images"].nunique() == 1 < bands.results["family"].nunique()
    fitting = trainer(callback(perturbations=["hybrid:3"]))
    with pytest.raises(InputError, match="by their index"):
        fitting.fit(Project(), loader(), LOADERS["iterable"]())
    assert fitting.global_step == 0
