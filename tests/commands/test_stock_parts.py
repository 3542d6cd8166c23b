"""Lightning's own callbacks and loggers, given to `train`."""

from pathlib import Path

import pandas as pd
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lightning_freq import BandModule, InputError, load_config, train
from lightning_freq.errors import Interrupted
from tests import tiny
from tests.commands.launching import StopAt


def config(data, *more, out="run"):
    return load_config(*tiny.settings(data, out), "attack.method=none", *more)


def logged(name, out="run"):
    rows = pd.read_csv(f"{out}/metrics.csv", float_precision="round_trip")
    return rows.loc[rows["metric"] == name, "value"].tolist()


@pytest.mark.slow
def test_stock_loggers_get_the_runs_numbers_and_the_run_gets_a_callbacks(stripes):
    loggers = [CSVLogger("csv", version=0), TensorBoardLogger("board", version=0)]
    kept = ModelCheckpoint("kept", monitor="val/top1", mode="max")
    train(config(stripes), callbacks=[LearningRateMonitor("step"), kept], logger=loggers)
    train(config(stripes, out="plain"))
    torch.testing.assert_close(tiny.weights("run"), tiny.weights("plain"), rtol=0, atol=0)
    table = pd.read_csv("csv/lightning_logs/version_0/metrics.csv")
    board = EventAccumulator("board/lightning_logs/version_0").Reload()
    for name in ("train/loss", "val/top1", "band/lp4"):
        assert logged(name) == logged(name, "plain")
        assert table[name].dropna().tolist() == pytest.approx(logged(name))
        assert [event.value for event in board.Scalars(name)] == pytest.approx(logged(name))
    rates = logged("train/lr")
    assert logged("lr-AdamW/pg1") == pytest.approx([rates[0], *rates[2:]])
    assert str(BandModule.load_from_checkpoint(kept.best_model_path).band) == "lp10"


@pytest.mark.slow
@pytest.mark.parametrize("step", [8, 12])
def test_early_stopping_keeps_its_count_over_a_resume_and_finishes_the_run(stripes, step):
    settings = ("train.epochs=9", "train.ema_decay=0.9")

    def run(*more, out="run"):
        stopping = EarlyStopping("val/loss", min_delta=100, patience=2)
        return train(config(stripes, *settings, out=out), callbacks=[stopping, *more])

    with pytest.raises(Interrupted):
        run(StopAt(step))
    assert run()["epoch"].max() == 2
    run(out="unbroken")
    assert run()["epoch"].max() == 2
    tiny.assert_same_run("run", "unbroken")


@pytest.mark.slow
def test_the_best_checkpoint_is_that_of_the_best_epoch_also_after_a_resume(stripes):
    class Wreck(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if trainer.current_epoch == 7:
                module.classifier.backbone.fc.weight.data.zero_()

    settings = config(stripes, "model.name=test_resnet", "train.epochs=8")
    with pytest.raises(Interrupted):
        train(settings, callbacks=[Wreck(), StopAt(44)])
    train(settings, callbacks=[Wreck()])
    top1 = logged("val/top1")
    assert top1[-1] < max(top1)
    assert torch.load("run/checkpoints/best.ckpt")["epoch"] == top1.index(max(top1)) + 1


def test_a_callback_whose_state_could_not_be_read_back_is_refused(stripes):
    class Stateful(Callback):
        def state_dict(self):
            return {"place": Path()}

    with pytest.raises(InputError, match=r"a callback's state holds .*Path"):
        train(config(stripes), callbacks=Stateful())
    with pytest.raises(InputError, match="another dirpath"):
        train(config(stripes), callbacks=ModelCheckpoint("run/checkpoints", "best"))
    with pytest.raises(InputError, match="expected a Logger"):
        train(config(stripes), logger="tensorboard")


@pytest.mark.slow
def test_a_run_is_resumed_with_compiling_on_or_off(stripes):
    plain = ("model.name=test_resnet", "train.optimizer=sgd", "train.adversarial.method=fpgd")
    train(config(stripes, *plain, out="eager"))
    torch._dynamo.utils.counters.clear()
    with pytest.raises(Interrupted):
        train(config(stripes, *plain, "trainer.compile=true"), callbacks=StopAt(4))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
    train(config(stripes, *plain, "attack.method=fpgd"))
    torch.testing.assert_close(tiny.weights("run"), tiny.weights("eager"), atol=1e-3, rtol=1e-2)
