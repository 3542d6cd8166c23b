"""Marks that say what a setting changes, from which a run's identity is built.

A mark wraps the type of a field, as in `workers: NoEffect[int | None] = None`, and one on a
section holds for all its fields. A setting without a mark counts in every command, so forgetting
one can only make a check too strict.
"""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from enum import Enum, auto
from typing import Annotated, Any, TypeVar, get_origin, get_type_hints

T = TypeVar("T")


class Effect(Enum):
    BOTH = auto()
    WEIGHTS = auto()
    MEASUREMENTS = auto()
    NEITHER = auto()


TrainingOnly = Annotated[T, Effect.WEIGHTS]
"""It changes the weights that `train` ends with, and `eval` does not depend on it."""
MeasuringOnly = Annotated[T, Effect.MEASUREMENTS]
"""It changes what is measured, and not the weights."""
NoEffect = Annotated[T, Effect.NEITHER]
"""It changes neither."""
ByContent = Annotated[T, Effect.NEITHER]
"""It says where images, labels or weights are found. What is found there counts in its place."""


def with_effects(
    section: Any, prefix: str = "", inherited: Effect = Effect.BOTH
) -> Iterator[tuple[str, Any, Effect]]:
    """The dotted key, the value and the effect of each setting of a config."""
    hints = get_type_hints(type(section), include_extras=True)
    for field in fields(section):
        hint, value = hints[field.name], getattr(section, field.name)
        effect = hint.__metadata__[0] if get_origin(hint) is Annotated else inherited
        if is_dataclass(value):
            yield from with_effects(value, f"{prefix}{field.name}.", effect)
        else:
            yield prefix + field.name, value, effect
