"""These fail when Lightning changes the private state that `loops_at` writes."""

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader

from lightning_freq.training.resume import loops_at
from tests import tiny

STEPS, ACCUMULATION = 3, 2


class Diary(LightningModule):
    def __init__(self, position=None):
        super().__init__()
        self.weight, self.position, self.events = torch.nn.Parameter(torch.ones(1)), position, []

    def note(self, event):
        logged_as = self.trainer.fit_loop.epoch_loop._batches_that_stepped
        self.events.append((event, self.current_epoch, self.global_step, logged_as))

    def training_step(self, batch, index):
        self.note(f"batch {index}")
        return self.weight.sum()

    def validation_step(self, batch, index):
        self.note(f"validation {index}")

    def on_train_epoch_end(self):
        self.note("end")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def on_load_checkpoint(self, checkpoint):
        checkpoint["loops"] = loops_at(self.trainer, *self.position, STEPS)


class Rest:
    """Batches that, like our sampler's, begin at the step that the run has reached."""

    def __init__(self, module):
        self.module = module

    def __len__(self):
        return STEPS * ACCUMULATION

    def __iter__(self):
        done = self.module.global_step - self.module.current_epoch * STEPS
        yield from torch.arange(done * ACCUMULATION, len(self))


@pytest.mark.parametrize("validates", [False, True])
@pytest.mark.parametrize(("epoch", "step"), [(0, 1), (0, 3), (1, 3), (1, 5), (2, 9)])
def test_a_resumed_loop_does_just_what_an_unbroken_one_had_left(epoch, step, validates):
    def fit(module, **options):
        trainer = Trainer(
            max_epochs=3,
            accumulate_grad_batches=ACCUMULATION,
            limit_val_batches=float(validates),
            num_sanity_val_steps=0,
            **tiny.QUIET,
        )
        trainer.fit(module, Rest(module), DataLoader(range(2)), **options)
        trainer.save_checkpoint("saved.ckpt")
        return module.events

    left = [event for event in fit(Diary()) if event[1] >= epoch and event[2] >= step]
    assert fit(Diary((epoch, step)), ckpt_path="saved.ckpt") == left
