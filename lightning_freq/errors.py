"""The ways a command ends early, asks for a fact, or warns of a number."""

import difflib
import json
import re
import shlex
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager

EXIT_FAILED, EXIT_BAD_INPUT, EXIT_CANCELLED, EXIT_UNFINISHED = 1, 2, 130, 143
MAX_IMAGES = 1_000_000_000


class InputError(ValueError):
    """Something the user gave is wrong. The message says what, and what to do.

    Example:
        >>> from lightning_freq import Band
        >>> try:
        ...     Band.parse("lowpass")
        ... except InputError as error:
        ...     print("lowpass" in str(error))
        True
    """


class RunError(RuntimeError):
    """A run cannot go on, though its input was accepted."""


class Interrupted(Exception):
    """A signal ended the run after it had saved its state. Its text is the command to go on."""

    def __init__(self, *command: str, by_user: bool = False) -> None:
        super().__init__(*command)
        self.by_user = by_user

    @property
    def status(self) -> int:
        """A run that its user has stopped must not be queued again, as a preempted one is."""
        return EXIT_CANCELLED if self.by_user else EXIT_UNFINISHED

    @property
    def farewell(self) -> str:
        advice = f"To continue: {self}" if self.args else "Repeat the command to resume."
        return f"Stopped before the end. {advice}"


class ResultWarning(UserWarning):
    """A number is right, but easy to read too much into.

    Example:
        >>> import warnings
        >>> warnings.simplefilter("error", ResultWarning)  # doctest: +SKIP
    """


def warn(message: str) -> None:
    warnings.warn(message, ResultWarning, stacklevel=3)


@contextmanager
def capture_warnings() -> Iterator[list[str]]:
    """After the block, the list holds its `ResultWarning`s, which have not been shown."""
    messages: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ResultWarning)
        yield messages
    messages += dict.fromkeys(str(w.message) for w in caught if w.category is ResultWarning)


def nearest(name: str, valid: Iterable[str]) -> str:
    """A hint to append to a message, or nothing when no valid name is close."""
    matches = difflib.get_close_matches(name, list(valid), n=1)
    return f' Did you mean "{matches[0]}"?' if matches else ""


def quoted(names: Collection[object], shown: int = 5) -> str:
    """The first few names, quoted, and the count of the rest."""
    first = ", ".join(f'"{name}"' for name, _ in zip(names, range(shown), strict=False))
    return first if len(names) <= shown else f"{first} and {len(names) - shown:,} more"


def legible(name: str) -> str:
    """A file's name with a question mark for each byte that is not UTF-8, as a label."""
    return name.encode(errors="replace").decode()


def first_line(error: BaseException | str) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def check_choice(key: str, value: str, valid: Collection[str]) -> None:
    if value not in valid:
        hint = nearest(value, valid) or nearest(str(value).lower(), valid)
        raise InputError(f'{key} "{value}": expected {", ".join(valid)}.{hint}')


def check_range(key: str, value: float | None, low: float, high: float, hint: str = "") -> None:
    """Refuse a value outside [low, high], and NaN. None stands for a default and passes."""
    if value is not None and not low <= value <= high:
        raise InputError(f"{key}={value}: expected a number from {low:,} to {high:,}.{hint}")


def ask(problem: str, choices: Mapping[str, str]) -> InputError:
    """The refusal to guess a fact that decides a number.

    Args:
        problem: What is unknown, as a sentence.
        choices: Settings as they are typed in a command, each with what it would mean.
    """
    lines = [f"{problem} Give one of these:"]
    for typed, meaning in choices.items():
        shown = keywords = _as_keywords(typed)
        # A key without a section is a keyword that only Python has.
        if "." in typed.partition("=")[0]:
            shown = f"{typed}  (in Python, {keywords})"
        lines.append(f"  {shown}: {meaning}")
    return InputError("\n".join(lines))


def _as_keywords(typed: str) -> str:
    keywords = []
    for setting in shlex.split(typed):
        key, _, text = setting.partition("=")
        name, value = key.rpartition(".")[2], json.dumps(text, ensure_ascii=False)
        if text in ("true", "false") or re.fullmatch(r"[\d./]*[\d…]", text):
            value = text.capitalize()
        is_argument = key.startswith("model.args.")
        keywords.append(f'args={{"{name}": {value}}}' if is_argument else f"{name}={value}")
    return ", ".join(keywords)
