"""The built-in objectives, by the names that `train.objective` takes.

An objective is a callable `(model, batch) -> loss`, given a `TrainingModel` and a `TrainingBatch`.
It may return a dict of named terms that holds `loss`, and each term is logged as `train/NAME`.

To add one, write a function or class that returns it, and name that here. Its positional
parameters are the arguments in `NAME:A:B`, which are converted to their annotated types.
"""

from collections.abc import Callable
from typing import Any

from lightning_freq.training.objectives.adversarial import Adversarial, Trades
from lightning_freq.training.objectives.regularisers import Paired, Sensitivity

OBJECTIVES: dict[str, Callable[..., Any]] = {
    "paired": Paired,
    "sensitivity": Sensitivity,
    "adversarial": Adversarial,
    "trades": Trades,
}
