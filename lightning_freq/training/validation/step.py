"""Sees what a validation step gives `forward`, which settles how its batches are to be read.

It is seen at the first layer that `forward` runs. So it does not matter whether the step calls
`self(x)`, `self.forward(x)` or the network that `forward` calls.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from lightning_freq.attacks.forward import evaluating

_TOLERANCE = 1e-3


class _Reached(Exception):
    """Ends a pass at its first layer."""


class StepWatch:
    """Create it before the step and `close` it after.

    Each of `trials` calls the module as the step may do, under one reading of the batch.
    """

    def __init__(self, module: nn.Module, trials: Sequence[Callable[[], Any]]) -> None:
        self._layers = [layer for layer in module.modules() if _is_layer(layer)] or [module]
        self._given: list[Tensor] = []
        self.ran_a_layer = False
        with ExitStack() as stack:
            # Compiled code would ignore the hooks, or keep them for good.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            with evaluating(module):
                self._expected = list(map(self._first_call, trials))
            stack.enter_context(self._hooked(self._note))
            self._stack = stack.pop_all()

    @property
    def ran_forward(self) -> bool:
        return bool(self._given)

    def close(self) -> int | None:
        """The index of the first trial that gave the layer what the step did, if one did."""
        self._stack.close()
        for index, call in enumerate(self._expected):
            if call is not None and any(_start_alike(call[1], given) for given in self._given):
                return index
        return None

    def _first_call(self, trial: Callable[[], Any]) -> tuple[nn.Module, Tensor] | None:
        calls = []

        def stop(layer: nn.Module, given: Tensor) -> None:
            calls.append((layer, given))
            raise _Reached

        # Forking leaves the step the same random numbers, for a model that draws some.
        devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        with torch.random.fork_rng(devices), self._hooked(stop), suppress(_Reached):
            trial()
        return calls[0] if calls else None

    def _note(self, layer: nn.Module, given: Tensor) -> None:
        self.ran_a_layer = True
        if any(call is not None and call[0] is layer for call in self._expected):
            self._given.append(given.detach().clone())

    @contextmanager
    def _hooked(self, note: Callable[[nn.Module, Tensor], None]) -> Iterator[None]:
        def hook(layer: nn.Module, arguments: tuple[Any, ...]) -> None:
            if arguments and isinstance(arguments[0], Tensor) and arguments[0].ndim:
                note(layer, arguments[0])

        with ExitStack() as hooks:
            for layer in self._layers:
                hooks.enter_context(layer.register_forward_pre_hook(hook))
            yield


def _is_layer(module: nn.Module) -> bool:
    """A smallest module with weights. Scripted ones take no hooks."""
    if isinstance(module, torch.jit.ScriptModule) or not list(module.parameters()):
        return False
    inner = (child for name, child in module.named_children() if name != "parametrizations")
    return not any(list(child.parameters()) for child in inner)


def _start_alike(expected: Tensor, given: Tensor) -> bool:
    """A step may pass its batch in chunks, or with other views of the images after it."""
    count = min(len(expected), len(given))
    rounding = torch.finfo(expected.dtype).eps if expected.is_floating_point() else 0
    expected, given = (values[:count].float().nan_to_num(0, 0, 0) for values in (expected, given))
    tolerance = max(_TOLERANCE, 8 * rounding) * expected.abs().max()
    return expected.shape == given.shape and bool((expected - given).abs().max() <= tolerance)
