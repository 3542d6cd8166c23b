"""Logs numbers through Lightning, and leaves alone every name that the user logs too."""

from collections.abc import Mapping

import torch
from lightning.pytorch import LightningModule, Trainer

from lightning_freq.distributed import ranks


class YieldingLog:
    def __init__(self) -> None:
        self._logged: dict[str, float] = {}

    def log(
        self, trainer: Trainer, module: LightningModule, hook: str, metrics: Mapping[str, float]
    ) -> None:
        """Log as soon as the module's own `hook` has run, which follows the callbacks' hooks.

        Two values logged under one name in one hook would be averaged. Until then, the numbers
        stand in `callback_metrics`, where any of the user's own replace them.
        """
        shown = trainer.callback_metrics
        free = [name for name in metrics if name not in shown or self._is_ours(name, shown[name])]
        provisional = {name: torch.tensor(metrics[name]) for name in free}
        shown.update(provisional)
        patched, run_hook = vars(module).get(hook), getattr(module, hook)

        def then_log() -> None:
            if patched is None:
                delattr(module, hook)
            else:
                setattr(module, hook, patched)
            run_hook()
            now = trainer.callback_metrics
            kept = {name for name in free if now.get(name) is provisional[name]}
            kept = kept.intersection(*ranks.gather(kept))
            self._logged = {name: metrics[name] for name in free if name in kept}
            # All processes hold the same numbers, so their maximum is exact.
            module.log_dict(self._logged, sync_dist=True, reduce_fx="max")

        setattr(module, hook, then_log)

    def _is_ours(self, name: str, shown: torch.Tensor) -> bool:
        return name in self._logged and bool(shown == self._logged[name])
