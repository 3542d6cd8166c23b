"""Lists the images under a folder, and remembers the list until a folder changes."""

import fcntl
import hashlib
import json
import logging
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import pyarrow as pa
from platformdirs import user_cache_path
from tqdm import tqdm

from lightning_freq.data.decode import EXTENSIONS
from lightning_freq.errors import InputError

_NOT_IMAGES = (
    *(".txt", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".yaml", ".yml", ".md", ".html"),
    *(".py", ".ipynb", ".sh", ".log", ".db", ".ini", "readme", "license", "licence"),
)
_NAMES_KEPT = 5
# A folder changed this recently can change again without its timestamp moving.
_SETTLE_NS = 2_000_000_000
_REPORT_EVERY = 200_000

log = logging.getLogger(__name__)


@dataclass
class LeftOut:
    """The files without an image's extension."""

    count: int = 0
    unknown: int = 0
    """How many of them may be images: all but tables, notes and the like."""
    examples: list[str] = field(default_factory=list)
    """The first few that may be images."""

    def add(self, paths: list[str]) -> None:
        unknown = sorted(path for path in paths if not path.lower().endswith(_NOT_IMAGES))
        self.count += len(paths)
        self.unknown += len(unknown)
        names = unknown[: _NAMES_KEPT - len(self.examples)]
        self.examples += [os.fsencode(name).decode(errors="replace") for name in names]


def cache_folder() -> Path:
    return user_cache_path("lightning_freq")


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def subfolders(folder: Path) -> list[str]:
    with os.scandir(folder) as entries:
        return sorted(entry.name for entry in entries if _is_folder(entry))


def list_images(folder: Path) -> pa.Array:
    """The paths of all images, relative to the folder, in a fixed order."""
    return list_files(folder)[0]


def list_files(folder: Path) -> tuple[pa.Array, LeftOut]:
    """The images, and the other files that are not hidden."""
    # With the inode, since nodes that share a home may each have their own copy at one path.
    place = os.fsencode(f"{folder.resolve()} {folder.stat().st_ino}")
    cache = cache_folder() / "index" / f"{hashlib.sha256(place).hexdigest()[:24]}.arrow"
    with ExitStack() as stack:
        # Without a cache that can be written and locked, each process lists the files itself.
        with suppress(OSError):
            cache.parent.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context(cache.with_suffix(".lock").open("a"))
            fcntl.lockf(lock, fcntl.LOCK_EX)
        return _read_cache(cache, folder) or _scan(folder, cache)


def _read_cache(cache: Path, folder: Path) -> tuple[pa.Array, LeftOut] | None:
    with suppress(OSError, KeyError, pa.ArrowException):
        table = pa.ipc.open_file(pa.memory_map(str(cache))).read_all()
        stamps = json.loads(table.schema.metadata[b"stamps"])
        if all(_stamp(folder / name) == stamp for name, stamp in stamps.items()):
            return table["path"].chunk(0), LeftOut(**json.loads(table.schema.metadata[b"left_out"]))
    return None


def _scan(folder: Path, cache: Path) -> tuple[pa.Array, LeftOut]:
    settled = time.time_ns() - _SETTLE_NS
    stamps: dict[str, list[int]] = {}
    chunks = [pa.array([], pa.string())]
    count, left_out = 0, LeftOut()
    with tqdm(desc=f"Indexing {folder}", unit=" images", delay=1, leave=False, disable=None) as bar:
        for paths, others in _walk(folder, "", stamps, frozenset()):
            left_out.add(others)
            chunks.append(paths)
            bar.update(len(paths))
            before, count = count, count + len(paths)
            if bar.disable and count // _REPORT_EVERY > before // _REPORT_EVERY:
                log.info(f"Indexing {folder}: {count:,} images so far")
    paths = pa.concat_arrays(chunks)
    if count and all(changed < settled for _, changed in stamps.values()):
        metadata = {"stamps": json.dumps(stamps), "left_out": json.dumps(asdict(left_out))}
        table = pa.table({"path": paths}, metadata=metadata)
        partial = cache.with_suffix(f".{os.getpid()}.partial")
        with suppress(OSError):
            with pa.ipc.new_file(str(partial), table.schema) as writer:
                writer.write_table(table)
            partial.replace(cache)
    return paths, left_out


def _walk(
    root: Path, prefix: str, stamps: dict[str, list[int]], parents: frozenset[Path]
) -> Iterator[tuple[pa.Array, list[str]]]:
    """Each folder's images, and its other files."""
    folder = root / prefix
    if (real := folder.resolve()) in parents:
        raise InputError(f"{folder} is a link to a folder that contains it. Remove the link.")
    stamps[prefix] = _stamp(folder)
    files: list[str] = []
    others: list[str] = []
    folders = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if _is_folder(entry):
                folders.append(entry.name)
            elif not is_hidden(entry.name):
                is_image = entry.name.lower().endswith(EXTENSIONS)
                (files if is_image else others).append(prefix + entry.name)
    try:
        yield pa.array(sorted(files), pa.string()), others
    except UnicodeError as error:
        raise InputError(f"{folder} holds a name that is not UTF-8: {error!r}.") from error
    for name in sorted(folders):
        yield from _walk(root, f"{prefix}{name}/", stamps, parents | {real})


def _is_folder(entry: os.DirEntry[str]) -> bool:
    if is_hidden(entry.name):
        return False
    # Following a million links to images would cost a million calls to stat.
    if entry.name.lower().endswith(EXTENSIONS):
        return entry.is_dir(follow_symlinks=False)
    if entry.is_symlink() and not os.path.exists(entry):
        raise InputError(f"{entry.path} is a broken link, and may be a class. Mend or remove it.")
    return entry.is_dir()


def _stamp(folder: Path) -> list[int]:
    """Unlike the modification time, the change time cannot be set back by tar or rsync."""
    status = folder.stat()
    return [status.st_ino, status.st_ctime_ns]
