"""Training ideas: builds the augmentations and the objective that a run names, and checks them.

An idea is given as a built-in name (`mixup:0.2`), as `FILE.py:FACTORY:ARGUMENTS`, or as a Python
callable.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from lightning_freq.data.datamodule import TrainingBatch
from lightning_freq.distributed import ranks
from lightning_freq.errors import InputError, nearest, quoted
from lightning_freq.models.classifier import ModelSpec, with_channels
from lightning_freq.models.user_code import Factory, UntrustedName, is_factory
from lightning_freq.parsing import as_list, convert
from lightning_freq.spectral import Band, without_files
from lightning_freq.training.augmentations import AUGMENTATIONS
from lightning_freq.training.objectives import OBJECTIVES
from lightning_freq.training.objectives.adversarial import Adversarial
from lightning_freq.training.objectives.model import Terms, TrainingModel, top1
from lightning_freq.training.user_objects import Variables, digest_of

Given = str | Callable[..., Any]
AUGMENTATION, OBJECTIVE = "augmentation", "objective"

_BUILT_IN: dict[str, Mapping[str, Any]] = {AUGMENTATION: AUGMENTATIONS, OBJECTIVE: OBJECTIVES}
_KEYWORDS = {AUGMENTATION: "augment", OBJECTIVE: "objective"}
_PYTHON = "python:"
_LOGGED_BY_THE_RUN = ("lr", "images_per_second", "skipped")


def listed(augment: Given | Sequence[Given] | None) -> list[Given]:
    """One augmentation, a sequence of them, or names with commas between them, as a list."""
    if isinstance(augment, str):
        return as_list(augment)
    if isinstance(augment, Sequence):
        return list(augment)
    return [] if augment is None else [augment]


def checked_name(name: str, role: str) -> str:
    """The name as a run stores it. A user's file is neither read nor run."""
    if is_factory(name):
        return name
    kind, *arguments = name.split(":")
    name = ":".join([kind.strip().lower(), *map(without_files, arguments)])
    _built_in(name, role, num_classes=2, fill=0.0)
    return name


def _built_in(name: str, role: str, **offered: Any) -> Any:
    kind, *texts = name.split(":")
    known = _BUILT_IN[role]
    if kind not in known:
        hint = nearest(kind, known)
        for other, names in _BUILT_IN.items():
            if kind in names:
                hint = f" It is an {other}: give it as train.{_KEYWORDS[other]}."
        raise InputError(f'{role} "{name}": expected {", ".join(known)} or FILE.py:FACTORY.{hint}')
    signature = inspect.signature(known[kind])
    keywords = {key: value for key, value in offered.items() if key in signature.parameters}
    positional = [one for one in signature.parameters.values() if one.name not in keywords]
    try:
        signature.bind(*texts, **keywords)
        types = [one.annotation for one in positional] + [str for _ in texts]
        return known[kind](*map(convert, texts, types), **keywords)
    except (TypeError, ValueError) as error:
        form = ":".join([kind, *(one.name.upper() for one in positional)])
        raise InputError(
            f'{role} "{name}": {str(error).rstrip(".")}. Its form is {form}.'
        ) from error


class Idea(nn.Module):
    """One augmentation or objective. If that is a module, it is moved, trained and saved."""

    def __init__(self, given: Given, role: str) -> None:
        super().__init__()
        self.role, self.was_called = role, False
        self.function: Any = None
        self._variables: Variables | None = None
        self._to_restore: Mapping[str, bytes | None] = {}
        self._built_for = 0
        if isinstance(given, str):
            self.name = given if given.startswith(_PYTHON) else checked_name(given, role)
        elif callable(given) and not inspect.isclass(given):
            named = getattr(given, "func", given)
            self.name = _PYTHON + getattr(named, "__name__", type(named).__name__)
            self.function, self._variables = given, Variables(given)
        else:
            raise InputError(
                f"{role} {given!r}: expected a name, a function, or an instance of a class."
            )
        self.identity = self.name.rpartition(".py:")[2]
        """The name without a file's path."""
        self.is_built_in = not (is_factory(self.name) or self.name.startswith(_PYTHON))
        self.is_only_named = isinstance(given, UntrustedName) or (
            isinstance(given, str) and given.startswith(_PYTHON)
        )
        """Whether it is code that a checkpoint names, which must be given again to be run."""

    def __str__(self) -> str:
        return f'the {self.role} "{self.name.removeprefix(_PYTHON)}"'

    def digest(self) -> str:
        if is_factory(self.name):
            return Factory(self.name, self.role).digest()
        return digest_of(self.function)

    def build(self, spec: ModelSpec) -> None:
        """Make the callable of a name. A user's is made again only for other outputs."""
        if self.is_built_in:
            offered = {"num_classes": spec.outputs, "fill": spec.fill_for()}
            self.function = _built_in(self.name, self.role, **offered)
        elif is_factory(self.name) and spec.outputs != self._built_for and not self.is_only_named:
            self.function, self._built_for = self._from_file(spec.outputs), spec.outputs
            self._variables = Variables(self.function)

    def forward(self, *arguments: Any, device: torch.device) -> Any:
        if self._to_restore and self._variables:
            self._variables.restore(self._to_restore, device)
        self._to_restore, self.was_called = {}, True
        return self.function(*arguments)

    def changed_variables(self) -> Mapping[str, bytes | None]:
        return self._to_restore or (self._variables.changed() if self._variables else {})

    def restore_variables(self, changed: Mapping[str, bytes | None]) -> None:
        """They are put back at the next call, by when the callable and its device are known."""
        self.check_resumable(changed)
        self._to_restore = changed

    def check_resumable(self, changed: Mapping[str, bytes | None]) -> None:
        if lost := [name.rpartition(".")[2] for name, saved in changed.items() if saved is None]:
            raise InputError(
                f"{self} changes {quoted(lost)} as it runs, which a checkpoint cannot hold, so the "
                "run could not be resumed. Keep its state in tensors and plain values, or give it "
                "state_dict() and load_state_dict(). For random numbers, use the global generators "
                "of torch, NumPy or Python, which `train` seeds for each step."
            )

    def check_first_step(self, module: nn.Module) -> None:
        """Refuse an idea that the step left out, or whose weights `module` does not train."""
        if not self.was_called:
            raise InputError(
                f"the training_step of {type(module).__name__} does not use {self}. Let it call "
                "super().training_step(batch, batch_idx), or leave that out."
            )
        trained, held = (
            set(module.parameters()),
            self._variables.values() if self._variables else {},
        )
        for name, value in (held | {"self": getattr(self.function, "__self__", None)}).items():
            weights = value.parameters() if isinstance(value, nn.Module) else [value]
            if any(
                isinstance(w, nn.Parameter) and w.requires_grad and w not in trained
                for w in weights
            ):
                raise InputError(
                    f'{self} holds weights in "{name.rpartition(".")[2]}", which would not be '
                    "trained. Make it an nn.Module with them as attributes, or freeze them with "
                    "requires_grad_(False)."
                )

    def _from_file(self, num_classes: int) -> Any:
        hint = f"FACTORY must be a class, or a function that returns the {self.role}."
        try:
            function = Factory(self.name, self.role).build(offered={"num_classes": num_classes})
        except InputError as error:
            if "missing a required" not in str(error):
                raise
            raise InputError(f"{error} {hint}") from error
        if not callable(function):
            raise InputError(f"{self} gives a {type(function).__name__}. {hint}")
        return function


class Ideas(nn.Module):
    """A run's augmentations, in order, and its objective: by default the cross-entropy."""

    def __init__(self, augment: Sequence[Given], objective: Given | None) -> None:
        super().__init__()
        self.augmentations = nn.ModuleList(Idea(given, AUGMENTATION) for given in augment)
        self.objective = None if objective is None else Idea(objective, OBJECTIVE)
        self._spec: Any = None

    @property
    def all(self) -> list[Any]:
        return [*self.augmentations, self.objective] if self.objective else [*self.augmentations]

    def fingerprint(self) -> dict[str, Any]:
        """Their part of a run's identity. It runs no code and names no path."""
        digests = [idea.digest() for idea in self.all if not idea.is_built_in]
        return {
            "train.augment": [idea.identity for idea in self.augmentations],
            "train.objective": self.objective and self.objective.identity,
            "the code of your augmentations and objective": " ".join(digests) or None,
        }

    def build(self, spec: ModelSpec, *, has_begun: bool = False) -> None:
        """Make the callables for this model. Once training `has_begun`, none may bring weights."""
        if spec is self._spec:
            return
        self._spec = spec
        for idea in self.all:
            before = idea.function
            idea.build(spec)
            if has_begun and idea.function is not before and idea.state_dict():
                raise InputError(
                    f"{idea} has weights or buffers, so it must be built before training begins. "
                    f"Give BandModule num_classes={spec.outputs}."
                )

    def check_given(self) -> None:
        for idea in self.all:
            if idea.is_only_named:
                raise InputError(
                    f"this module was trained with {idea}, and code is not run just because a "
                    f"checkpoint names it. To train on, give {_KEYWORDS[idea.role]}=… to "
                    "load_from_checkpoint."
                )

    def augment(self, pixels: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The batch after each augmentation in turn, in fp32. It works on copies."""
        pixels = with_channels(pixels, 1) if self._spec.grey else pixels
        pixels = pixels.to(torch.promote_types(pixels.dtype, torch.float32), copy=True)
        labels = labels.clone()
        for idea in self.augmentations:
            pixels, labels = self._checked(idea, pixels, idea(pixels, labels, device=pixels.device))
        return pixels, labels

    def terms(self, model: TrainingModel, batch: TrainingBatch) -> Terms:
        """The objective's `loss` and other terms, with `top1` wherever the logits were seen."""
        if self.objective is None:
            terms = {"loss": model.cross_entropy(model(batch.inputs), batch.labels)}
        else:
            device = batch.inputs.device
            result = self.objective(model, batch, device=device)
            terms = _checked_terms(self.objective, result, device)
        if "top1" not in terms and model.logits_of_inputs is not None:
            terms["top1"] = top1(model.logits_of_inputs, batch.labels)
        return terms

    def variables(self) -> list[dict[str, Any]]:
        """For a checkpoint: what the ideas have changed in each process. All must call it."""
        own = {key: idea.changed_variables() for key, idea in self._by_key().items()}
        return ranks.gather(own) if own else []

    def restore_variables(self, of_each_process: Sequence[Mapping[str, Any]]) -> None:
        if of_each_process:
            own = of_each_process[ranks.rank() % len(of_each_process)]
            for key, idea in self._by_key().items():
                idea.restore_variables(own.get(key, {}))

    def _by_key(self) -> dict[str, Idea]:
        return {f"{place} {idea.identity}": idea for place, idea in enumerate(self.all)}

    def _checked(self, idea: nn.Module, given: Tensor, result: Any) -> tuple[Tensor, Tensor]:
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if not (is_pair and all(isinstance(part, Tensor) for part in result)):
            raise InputError(f"{idea} returned {_shown(result)}: expected (pixels, labels).")
        (pixels, labels), count, classes = result, len(given), self._spec.outputs
        if (pixels.shape, pixels.dtype, pixels.device) != (given.shape, given.dtype, given.device):
            raise InputError(
                f"{idea} returned pixels that are {_shown(pixels)}: expected {_shown(given)}, "
                "like those that it was given."
            )
        is_hard = labels.shape == (count,) and labels.dtype == torch.int64
        is_soft = labels.shape == (count, classes) and labels.is_floating_point()
        if not (is_hard or is_soft) or labels.device != given.device:
            raise InputError(
                f"{idea} returned labels that are {_shown(labels)}: expected {count} class numbers "
                f"in int64, or {count}×{classes} probabilities, on {given.device}."
            )
        return pixels, labels.float() if is_soft else labels


def _checked_terms(idea: Idea, result: Any, device: torch.device) -> Terms:
    terms = dict(result) if isinstance(result, Mapping) else {"loss": result}
    if "loss" not in terms:
        raise InputError(f'{idea} returned a dict of {quoted(terms)}: expected "loss" among them.')
    loss = terms["loss"]
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
        raise InputError(
            f"{idea} returned a loss that is {_shown(loss)}: expected a tensor of one number, with "
            "a gradient. Take the mean over the batch, and do not detach it."
        )
    terms["loss"] = loss.squeeze()
    for name, value in terms.items():
        if isinstance(value, Real):
            terms[name] = value = torch.full((), float(value), dtype=torch.float32, device=device)
        if not (isinstance(name, str) and isinstance(value, Tensor) and value.ndim <= 1):
            raise InputError(
                f'{idea} returned the term "{name}" as {_shown(value)}: expected a number, or one '
                "for each image."
            )
        if name in _LOGGED_BY_THE_RUN:
            raise InputError(f'{idea} has a term "{name}", which the run logs itself. Rename it.')
    return terms


def _shown(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} of shape {tuple(value.shape)} on {value.device}"
    return f"a {type(value).__name__}"


def check_bands(ideas: Ideas, training_band: Band, size: int) -> None:
    """Refuse a built-in whose band is of no use at this size, or beside this training band."""
    for idea in (idea for idea in ideas.all if idea.is_built_in):
        made = _built_in(idea.name, idea.role, num_classes=2, fill=0.0)
        made = getattr(made, "adversary", made)
        if isinstance(made, Adversarial):
            made.attack(training_band, size, size)
        elif hasattr(made, "band"):
            Band.parse(made.band).check(size, size)
