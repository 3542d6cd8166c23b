"""What makes two runs the same, seeds of one experiment, or different."""

from dataclasses import dataclass, field
from pathlib import Path

import pytest
from lightning.pytorch import Callback

from lightning_freq import InputError, load_config, train
from lightning_freq.commands.identity import fixed_settings
from lightning_freq.config import Config
from lightning_freq.results.run import Run, runs_below, with_seeds_pooled
from tests import tiny
from tests.commands.launching import CHEAP, evaluation


class Shrink(Callback):
    def __init__(self, factor):
        self._by = factor

    def on_train_batch_end(self, trainer, module, *_):
        next(module.parameters()).data *= self._by


def pools(folder):
    return sorted(list(run.seeds) for run in with_seeds_pooled(runs_below(Path(folder), Run)))


def test_a_new_setting_counts_unless_it_says_otherwise():
    @dataclass(frozen=True)
    class Extended(Config):
        novelty: int = field(default=1)

    training, evaluating = (fixed_settings(command, Extended()) for command in ("train", "eval"))
    assert "novelty" in training.keys() & evaluating.keys()
    assert "train.adversarial.eps" in training.keys() - evaluating.keys()
    assert "attack.eps" in evaluating.keys() - training.keys()
    assert not {"data.workers", "wandb.mode", "train.checkpoint_steps"} & {*training, *evaluating}


@pytest.mark.slow
def test_seeds_pool_only_under_the_same_callbacks(stripes):
    def run(seed, factor, *more):
        settings = *tiny.settings(stripes, f"runs/{seed}"), *CHEAP, f"seed={seed}", *more
        train(load_config(*settings), Shrink(factor))

    run(1, 0.9), run(2, 0.9, "trainer.log_every_n_steps=1"), run(3, 0.5)
    for seed in (1, 2, 3):
        evaluation(f"runs/{seed}", out=f"evaluations/{seed}")
    for folder in ("runs", "evaluations"):
        assert sorted(map(len, pools(folder))) == [1, 2]
        assert [1, 2] in pools(folder)
    with pytest.raises(InputError, match=r"_by=0\.5.* and is now .*_by=0\.9"):
        run(3, 0.9)
