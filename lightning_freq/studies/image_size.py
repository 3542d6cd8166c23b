"""The size at which a study's models will see their images, known before any run starts."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from lightning_freq.config import read_layers
from lightning_freq.data.config import DataConfig
from lightning_freq.data.datamodule import DEFAULT_SIZE
from lightning_freq.data.sources.opening import native_size
from lightning_freq.errors import InputError
from lightning_freq.store.run_folder import RunFolder


def image_side(data: DataConfig, given_models: Sequence[str] | None) -> int:
    """`given_models` is None for a study that trains its own. Of several sizes, the least."""
    if data.size:
        return data.size
    if given_models is None:
        return _side_of_data(data)
    return min((_side_of_model(name, data) for name in given_models), default=DEFAULT_SIZE)


def _side_of_model(name: str, data: DataConfig) -> int:
    path = Path(name.partition(":")[0]).expanduser()
    if not path.exists():
        # Pretrained weights have a size of their own, which is near the default.
        return DEFAULT_SIZE
    run = RunFolder(path.parent.parent if path.is_file() else path)
    stored = read_layers([run.config]) if run.manifest.is_file() else []
    settings = {key: value for key, value, _ in stored}
    size = settings.get("data.size", "")
    return int(size) if size.isdigit() else _side_of_data(data)


def _side_of_data(data: DataConfig) -> int:
    # A study can be listed where its data is not. Running it reports what is wrong with the data.
    with suppress(InputError):
        return native_size(data) or DEFAULT_SIZE
    return DEFAULT_SIZE
