"""The images that `eval` works on, labelled with the model's outputs."""

from dataclasses import replace
from pathlib import Path

from lightning_freq.config import Config, load_config
from lightning_freq.data.classes import match_to_head
from lightning_freq.data.image_set import ImageSet
from lightning_freq.data.sources import evaluation_images, open_source, training_images
from lightning_freq.errors import warn
from lightning_freq.models.classifier import ModelSpec
from lightning_freq.store.run_folder import RunFolder

_SOURCE_FIELDS = ("path", "builtin", "labels", "file_column", "label_column", "first_label")
WHICH_DATA = [f"data.{name}" for name in _SOURCE_FIELDS]


def labelled_images(config: Config, spec: ModelSpec) -> tuple[Config, ImageSet]:
    """The images in balanced order, and the settings with the data that they came from.

    With no data given, a run is evaluated on its own validation images, also where it drew
    them from a single folder.
    """
    run = _training_config(config)
    if run is not None and config.data.path is None and config.data.builtin is None:
        inherited = {key: getattr(run.data, key) for key in _SOURCE_FIELDS}
        config = replace(config, data=replace(config.data, **inherited))
        _, images = training_images(run.data, spec.size, run.seed)
    else:
        images = evaluation_images(config.data, spec.size)
        if run is not None and _includes_training_images(config, run):
            warn(
                f"{config.data.path} has no validation split, so this includes the images that "
                "the model was trained on. Leave data.path out to use the ones it held out."
            )
    images = images.balanced(config.seed, config.eval.limit)
    class_map = Path(config.data.class_map).expanduser() if config.data.class_map else None
    outputs = match_to_head(images.classes, spec.classes, spec.outputs, class_map)
    names = spec.classes or [str(output) for output in range(spec.outputs)]
    return config, images.relabel(outputs, names)


def _training_config(config: Config) -> Config | None:
    source = config.model.checkpoint or config.model.name
    if source is None:
        return None
    path = Path(source).expanduser()
    folder = RunFolder(path.parent.parent if path.is_file() else path)
    if not folder.manifest.is_file() or not folder.config.is_file():
        return None
    return load_config(files=[folder.config])


def _includes_training_images(config: Config, run: Config) -> bool:
    if not (config.data.path and run.data.path):
        return False
    here, there = (Path(path).expanduser().resolve() for path in (config.data.path, run.data.path))
    return here == there and open_source(config.data, 0).val() is None
