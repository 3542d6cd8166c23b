"""Every prefix of the order is a fair subset."""

import numpy as np
import pytest

from lightning_freq import BandDataModule
from lightning_freq.data.image_set import hash_keys, subset_order
from tests.data.pictures import noise


def ordered(counts, seed=0, **options):
    labels = np.random.default_rng(0).permutation(np.repeat(range(len(counts)), counts))
    keys = hash_keys(list(map(str, range(len(labels)))), seed)
    return labels, keys, subset_order(labels, keys, **options)


@pytest.mark.parametrize("counts", [(2700, 300), (500, 50, 5), (40, 40, 13, 7)])
@pytest.mark.parametrize("seed", range(3))
def test_every_prefix_has_the_classes_proportions(counts, seed):
    labels, _, order = ordered(counts, seed)
    assert sorted(order) == list(range(len(labels)))
    taken = np.eye(len(counts))[labels[order]].cumsum(0)
    expected = np.arange(1, len(labels) + 1)[:, None] * np.array(counts) / len(labels)
    assert np.abs(taken - expected).max() < 1.5


def test_a_long_tail_of_single_images_has_its_share_from_the_start():
    labels, _, order = ordered([600] + [1] * 400)
    in_tail = (labels[order] > 0).cumsum()
    assert np.abs(in_tail - 0.4 * np.arange(1, 1001)).max() < 1.5


def test_small_classes_of_many_sizes_have_their_share_of_a_short_prefix():
    orders = (ordered(range(1, 101), seed) for seed in range(30))
    share = np.mean([labels[order[:20]] < 50 for labels, _, order in orders])
    assert share == pytest.approx(1275 / 5050, abs=0.05)


def test_equal_classes_take_turns_in_the_order_of_their_keys():
    labels, keys, order = ordered([7] * 5)
    by_class = [sorted(np.flatnonzero(labels == label), key=keys.item) for label in range(5)]
    turns = [sorted(turn, key=keys.item) for turn in zip(*by_class, strict=True)]
    assert order.tolist() == np.ravel(turns).tolist()
    assert order.tolist() == ordered([7] * 5, balanced=True)[2].tolist()


@pytest.mark.parametrize(("subsets", "counts"), [("proportional", [9, 3]), ("balanced", [6, 6])])
def test_a_training_limit_follows_the_setting(subsets, counts):
    images, labels = noise(0, 8)[None].repeat(40, 0), np.arange(40) % 4 == 0
    np.savez("data.npz", x_train=images, y_train=labels, x_val=images[:2], y_val=labels[:2])
    train, _ = BandDataModule("data.npz", limit=12, subsets=subsets).splits
    assert np.bincount(train.labels).tolist() == counts
