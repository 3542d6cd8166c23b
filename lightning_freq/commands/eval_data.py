"""The images that `eval` works on, labelled with the model's outputs."""

from dataclasses import replace
from pathlib import Path

from lightning_freq.commands.format_1 import with_old_data
from lightning_freq.commands.own_images import doubt_overlap, lies_in, unseen_by, unseen_by_weights
from lightning_freq.config import Config
from lightning_freq.data.checks import doubt_numbered_folders, doubt_pretraining
from lightning_freq.data.classes import imagenet_classes, match_to_head
from lightning_freq.data.config import DataConfig
from lightning_freq.data.datamodule import BandDataModule
from lightning_freq.data.image_set import ImageSet
from lightning_freq.data.sources.opening import evaluation_images
from lightning_freq.errors import capture_warnings
from lightning_freq.models.classifier import ModelSpec
from lightning_freq.models.config import ModelConfig
from lightning_freq.store.checkpoints import read_torch_file
from lightning_freq.store.run_folder import RunFolder

_SOURCE_FIELDS = ("path", "builtin", "labels", "file_column", "label_column", "first_label")
_SPLIT_FIELDS = ("train_split", "val_split")
_PIXEL_FIELDS = ("bit_depth", "alpha")
_CROP_FIELDS = ("augmentation", "crop_pct")
HOW_TO_READ = tuple(f"data.{name}" for name in _PIXEL_FIELDS)


def labelled_images(config: Config, spec: ModelSpec) -> tuple[Config, ImageSet]:
    """The images in balanced order, and the settings with the data that they came from.

    With no data given, a run is evaluated on its own validation images.
    """
    folder, run = _training_run(config)
    if run is None:
        known = {k: v for k, v in spec.reading.items() if k in _PIXEL_FIELDS + _CROP_FIELDS}
        config = replace(config, data=config.data.with_defaults(known))
        images = unseen_by_weights(spec, evaluation_images(config.data, spec.size))
    else:
        config = replace(config, data=_inherit(config.data, run.data, folder))
        images = evaluation_images(config.data, spec.size)
        images = unseen_by(folder, run, images, is_own=_is_same(config.data, run.data))
    has_seen_imagenet = run.model.pretrained if run else spec.classes == imagenet_classes()
    if has_seen_imagenet:
        doubt_pretraining(images)
    if spec.classes is None and config.data.class_map is None:
        doubt_numbered_folders(images)
    images = images.subset(config.data.seed)
    if run is not None:
        doubt_overlap(folder, images)
    class_map = Path(config.data.class_map).expanduser() if config.data.class_map else None
    outputs = match_to_head(images.classes, spec.classes, spec.outputs, class_map)
    of_data = dict(zip(outputs, images.classes, strict=True))
    names = spec.classes or [of_data.get(output, str(output)) for output in range(spec.outputs)]
    return config, images.relabel(outputs, names)


def training_doubts(config: Config, data: BandDataModule) -> list[str]:
    """What a training run's report says of its data."""
    with capture_warnings() as doubts:
        if config.model.pretrained:
            doubt_pretraining(data.splits[1])
    return data.warnings + doubts


def _inherit(given: DataConfig, run: DataConfig, folder: RunFolder) -> DataConfig:
    """A run's model gets the run's crop, and its data is read as the run read it."""
    if given.path is None and given.builtin is None:
        given = given.with_defaults({key: getattr(run, key) for key in _SOURCE_FIELDS})
    is_its_data = _is_same(given, run) or lies_in(folder, given.path)
    keys = [*_CROP_FIELDS, "seed", *(_SPLIT_FIELDS + _PIXEL_FIELDS if is_its_data else ())]
    return given.with_defaults({key: getattr(run, key) for key in keys})


def _is_same(first: DataConfig, second: DataConfig) -> bool:
    here, there = (
        Path(data.path).expanduser().resolve() if data.path else data.builtin
        for data in (first, second)
    )
    return here == there


def _training_run(config: Config) -> tuple[RunFolder, Config | None]:
    """The folder that the weights come from, and its settings if it is a training run."""
    path = Path(config.model.checkpoint or config.model.name or "?").expanduser()
    folder = RunFolder(path.parent.parent if path.is_file() else path)
    own = (folder.checkpoints.last, folder.checkpoints.previous, folder.checkpoints.best)
    newest = next(filter(Path.exists, own), None)
    if not folder.manifest.is_file() or newest is None:
        return folder, None
    # Not from config.yaml, which a user may edit in order to launch another run.
    settings = read_torch_file(newest)["config"]
    model = ModelConfig(pretrained=settings["model"]["pretrained"])
    run = Config(seed=settings["seed"], data=DataConfig(**settings["data"]), model=model)
    return folder, with_old_data(run) if folder.began_in_format_1 else run
