"""Watches one real validation step, to see that it computes what `forward` does on pixels.

Both are compared at the first and the last layer that `forward` runs. It therefore does not
matter whether the step calls `self(x)`, `self.forward(x)` or `self.network(x)`.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_freq.attacks.forward import evaluating
from lightning_freq.training.pixel_model import PixelModel

_VALUES_PER_IMAGE = 61
_INPUT_TOLERANCE, _OUTPUT_TOLERANCE = 1e-3, 2e-2


class _Call(NamedTuple):
    given: Tensor
    returned: Tensor


_Trace = dict[str, list[_Call]]
"""The calls of each layer, with the layers in the order in which they first ran."""


class Finding(NamedTuple):
    difference: str | None = None
    """How the step differs from `forward`, as the rest of a sentence about the step."""
    ran: bool = True
    does_more: bool = False
    """It runs what `forward` does, and the same layers on other images as well."""


class StepWatch:
    """Create it before the step and `close` it after. The step may use any of `candidates`."""

    def __init__(self, model: PixelModel, candidates: Sequence[Tensor]) -> None:
        self._expected = []
        with ExitStack() as stack:
            # Compiled code would ignore the hooks, or keep them for good.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            for pixels in candidates:
                # Forking leaves the step the same random numbers, for a model that draws some.
                devices = [pixels.device] if pixels.is_cuda else []
                with (
                    torch.random.fork_rng(devices),
                    evaluating(model),
                    _tracing(model.network) as trace,
                ):
                    model(pixels.clone())
                self._expected.append(trace)
            self._seen = stack.enter_context(_tracing(model.network))
            self._stack = stack.pop_all()

    def close(self) -> Finding:
        self._stack.close()
        if not self._seen or not self._expected[0]:
            return Finding(ran=False)
        findings = [_compare(expected, self._seen) for expected in self._expected]
        return next((one for one in findings if one.difference is None), findings[0])


def _compare(expected: _Trace, seen: _Trace) -> Finding:
    first, last = next(iter(expected)), next(reversed(expected))
    if missing := [name for name in (first, last) if name not in seen]:
        others = [name for name in seen if name not in expected]
        instead = f', and runs "{others[0]}", which forward does not' if others else ""
        return Finding(f'does not run the layer "{missing[0]}" as forward does{instead}')
    inputs = [torch.cat([call.given for call in trace[first]]) for trace in (expected, seen)]
    outputs = [torch.cat([call.returned for call in trace[last]]) for trace in (expected, seen)]
    if not _is_among(inputs[0], inputs[1], _INPUT_TOLERANCE):
        return Finding(
            f'preprocesses the images: the layer "{first}" got other values than it gets from '
            "forward(pixels). If the step only normalises them, pass its `mean` and `std`"
        )
    if not _is_among(outputs[0], outputs[1], _OUTPUT_TOLERANCE):
        return Finding(
            f'gets another output from the layer "{last}" than forward(pixels) does in eval mode'
        )
    return Finding(does_more=len(inputs[1]) > len(inputs[0]))


def _is_among(expected: Tensor, seen: Tensor, tolerance: float) -> bool:
    tolerance = max(tolerance, 8 * torch.finfo(expected.dtype).eps)
    expected, seen = (values.float().nan_to_num(0, 0, 0) for values in (expected, seen))
    return any(
        part.shape == expected.shape
        and (part - expected).abs().max() <= tolerance * expected.abs().max()
        for part in seen.split(len(expected))
    )


@contextmanager
def _tracing(network: nn.Module) -> Iterator[_Trace]:
    trace: _Trace = defaultdict(list)
    names = {layer: name for name, layer in network.named_modules() if _is_layer(layer)}

    def note(layer: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        if arguments and _is_batch(arguments[0]) and _is_batch(output):
            trace[names[layer]].append(_Call(_sketch(arguments[0]), _sketch(output)))

    with ExitStack() as hooks:
        for layer in names:
            hooks.enter_context(layer.register_forward_hook(note))
        yield trace


def _is_layer(module: nn.Module) -> bool:
    """A smallest module with weights. Scripted ones take no hooks."""
    if isinstance(module, torch.jit.ScriptModule) or not list(module.parameters()):
        return False
    inner = (child for name, child in module.named_children() if name != "parametrizations")
    return not any(list(child.parameters()) for child in inner)


def _is_batch(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and min(value.shape or [0]) > 0


def _sketch(batch: Tensor) -> Tensor:
    """Evenly spaced values of each image, so that a trace stays small."""
    rows = batch.detach().reshape(len(batch), -1)
    places = torch.arange(_VALUES_PER_IMAGE, device=rows.device) * rows.shape[1]
    return rows[:, places // _VALUES_PER_IMAGE]
