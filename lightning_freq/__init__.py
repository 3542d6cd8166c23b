"""Which frequencies a classifier uses, and which ones break it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_freq.attacks import (
        APGD,
        FPGD,
        FPGDL,
        Attack,
        MinNormAttack,
        StrictPGD,
        ThoroughAttack,
    )
    from lightning_freq.commands.analyze import analyze
    from lightning_freq.commands.compare import compare
    from lightning_freq.commands.evaluate import evaluate
    from lightning_freq.commands.explain import explain
    from lightning_freq.commands.resume import resume
    from lightning_freq.commands.train import train
    from lightning_freq.config import load_config
    from lightning_freq.data.datamodule import BandDataModule
    from lightning_freq.errors import InputError, ResultWarning
    from lightning_freq.evaluation.perturbations import Perturbation, Perturbed
    from lightning_freq.models.load import load_classifier
    from lightning_freq.report.result import Result, load_run
    from lightning_freq.spectral import Band, BandFilter
    from lightning_freq.training.callback import BandEvaluation
    from lightning_freq.training.module import BandModule

__version__ = "0.2.0"

# Each name is imported on first use, since Lightning, timm and wandb take seconds to load.
_MODULES = {
    "APGD": "attacks",
    "FPGD": "attacks",
    "FPGDL": "attacks",
    "Attack": "attacks",
    "MinNormAttack": "attacks",
    "StrictPGD": "attacks",
    "ThoroughAttack": "attacks",
    "Band": "spectral",
    "BandFilter": "spectral",
    "BandDataModule": "data.datamodule",
    "BandEvaluation": "training.callback",
    "BandModule": "training.module",
    "InputError": "errors",
    "Perturbation": "evaluation.perturbations",
    "Perturbed": "evaluation.perturbations",
    "Result": "report.result",
    "ResultWarning": "errors",
    "analyze": "commands.analyze",
    "compare": "commands.compare",
    "evaluate": "commands.evaluate",
    "explain": "commands.explain",
    "load_classifier": "models.load",
    "load_config": "config",
    "load_run": "report.result",
    "resume": "commands.resume",
    "train": "commands.train",
}
__all__ = [
    "APGD",
    "FPGD",
    "FPGDL",
    "Attack",
    "Band",
    "BandDataModule",
    "BandEvaluation",
    "BandFilter",
    "BandModule",
    "InputError",
    "MinNormAttack",
    "Perturbation",
    "Perturbed",
    "Result",
    "ResultWarning",
    "StrictPGD",
    "ThoroughAttack",
    "analyze",
    "compare",
    "evaluate",
    "explain",
    "load_classifier",
    "load_config",
    "load_run",
    "resume",
    "train",
]


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
