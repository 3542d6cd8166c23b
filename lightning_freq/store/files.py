"""Writes that survive a kill or a full disk, and that never lose a file of the user's.

Each folder that we write to has a hidden ledger with the digest and name of every file that we
put there. A file that is not in it was added or edited, and is moved aside before it is replaced.
"""

import hashlib
import json
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import IO, Any

from lightning_freq.errors import InputError, RunError

FORMAT_VERSION = 3
LEDGER = ".lightning_freq"
PARTIAL = ".lightning_freq.partial"

log = logging.getLogger(__name__)


class DamagedFile(InputError):
    pass


def check_version(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade lightning_freq."
        )


def read_json(path: Path) -> dict[str, Any]:
    """What one of our JSON files holds, or nothing if it does not exist."""
    if not path.exists():
        return {}
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        check_version(content["format_version"], path)
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError) as error:
        raise DamagedFile(f"{path} is damaged, or was not written by lightning_freq.") from error
    return content


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """The caller has read the old file as ours, and hands on what it held."""
    text = json.dumps({**content, "format_version": FORMAT_VERSION}, indent=2)
    write_text(path, text + "\n", checked=True)


def write_text(path: Path, text: str, *, checked: bool = False) -> None:
    with replacing(path, checked=checked) as file:
        file.write(text.encode(errors="replace"))


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the file and the remedy when a write fails."""
    try:
        yield
    except OSError as error:
        raise RunError(
            f"cannot write {path}: {error.strerror or error}. What was saved before is intact. "
            "Free some space or fix the permissions, then repeat the command, or continue a run "
            "with `lightning-freq resume FOLDER`."
        ) from error


@contextmanager
def replacing(
    path: Path, keep_old_as: Path | None = None, *, checked: bool = False
) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is whole and on the disk.

    A user's file is moved aside first. With `checked`, the caller has read the old one as ours.
    """
    # A sibling, because a rename is atomic only within one file system.
    partial = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if not checked:
                _add_to_ledger(path, partial)
                if is_foreign(path):
                    move_aside(path)
            if keep_old_as is not None and path.exists():
                path.replace(keep_old_as)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def move_aside(path: Path, reason: str = "may hold your own work") -> None:
    """Rename `results.csv` to `results.kept.csv`, or to the next free name, and say so."""
    stems = (f"{path.stem}.kept{number if number > 1 else ''}" for number in count(1))
    kept = next(free for free in map(path.with_stem, stems) if not os.path.lexists(free))
    with writing(kept):
        path.rename(kept)
    log.warning(f"{path} {reason}, and is kept as {kept.name}.")


def is_foreign(path: Path) -> bool:
    """Whether there is a file that we did not write, or that has been changed since."""
    if not path.is_file():
        return os.path.lexists(path)
    return _ledger_line(path, path) not in _ledger_lines(path.parent)


def _add_to_ledger(path: Path, content: Path) -> None:
    """Before the file `content` takes the place of `path`, so that a kill between does no harm."""
    with path.with_name(LEDGER).open("ab") as ledger:
        ledger.write(b"\n" + _ledger_line(path, content))
        ledger.flush()
        os.fsync(ledger.fileno())


def _ledger_lines(folder: Path) -> list[bytes]:
    ledger = folder / LEDGER
    return ledger.read_bytes().split(b"\n") if ledger.exists() else []


def _ledger_line(path: Path, content: Path) -> bytes:
    with content.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return os.fsencode(f"{digest} {path.name}")
