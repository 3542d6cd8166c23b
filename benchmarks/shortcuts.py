"""The coarse-to-fine search for dominant-frequency maps, beside the bin-by-bin method.

python -m benchmarks.shortcuts model.name=… model.checkpoint=… data.path=FOLDER eval.limit=2000
"""

import argparse

import pandas as pd
import torch
from torch import Tensor, nn

from lightning_freq import BandFilter, load_config
from lightning_freq.attacks.forward import predict
from lightning_freq.commands.eval_data import evaluation_data
from lightning_freq.commands.inputs import prepare_model
from lightning_freq.data.batch_source import StoredImages
from lightning_freq.data.batches import CroppedImages
from lightning_freq.data.transforms import CenterCrop
from lightning_freq.evaluation.shortcuts import Level, Search, harm_of
from lightning_freq.fp32 import disable_tf32
from lightning_freq.report.terminal import print_table
from lightning_freq.spectral import Band, Fill
from lightning_freq.spectral.array_mask import ArrayMask

PERCENTS = (1, 5, 10, 20)


def finished(
    search: Search, model: nn.Module, fill: Fill, pixels: Tensor, labels: Tensor
) -> Search:
    while not search.is_finished:
        side, cells = search.next_cells()
        level = Level(side, cells, harm_of(model, pixels, labels, fill, side, cells))
        search = Search(search.size, search.classes, [*search.levels, level], search.beam)
    return search


def quality(
    maps: dict[int, Band], model: nn.Module, fill: Fill, pixels: Tensor, labels: Tensor
) -> dict[str, float]:
    """Means over the classes, in per cent. A good map finds its class, and is missed when gone."""
    rows = []
    for label, band in maps.items():
        own = labels == label
        through = predict(model, BandFilter(band, fill)(pixels)).argmax(1) == label
        without = predict(model, BandFilter(~band, fill)(pixels[own])).argmax(1) == label
        rows.append([part.float().mean().item() for part in (through[own], through[~own], without)])
    means = pd.DataFrame(rows, columns=["TPR through", "FPR through", "TPR without"]).mean()
    return (100 * means).round(1).to_dict()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shortcuts", description=__doc__)
    parser.add_argument("settings", nargs="+", help="the key=value settings of `eval`")
    parser.add_argument("--images", type=int, default=500, help="how many the searches see")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    config, device = load_config(*arguments.settings), torch.device(arguments.device)
    model = prepare_model(config, device)
    spec = model.spec
    config, images, _ = evaluation_data(config, model)
    images = images.subset(config.data.seed, config.eval.limit)
    if len(images) < 2 * arguments.images:
        parser.error(f"{len(images):,} images are too few to search {arguments.images:,} of them")
    dataset = CroppedImages(images, CenterCrop.of(spec), spec.size, config.seed, False)
    everything = range(len(images))
    batch = next(StoredImages.of(dataset, len(images), 0).batches(everything, device))
    seen = batch.pixels[: arguments.images], batch.labels[: arguments.images]
    unseen = batch.pixels[arguments.images :], batch.labels[arguments.images :]
    size, classes = (spec.size, spec.size), seen[1].unique().tolist()
    # With a beam as wide as the spectrum, the first level already scores every single bin.
    ours, every_bin = Search(size, spec.outputs), Search(size, spec.outputs, beam=spec.size**2)
    rows = []
    for method, start in (("coarse to fine", ours), ("bin by bin", every_bin)):
        search = finished(start, model, spec.fill_for(), *seen)
        passes = sum(1 + level.cells.shape[1] for level in search.levels)
        for percent in PERCENTS:
            maps: dict[int, Band] = {c: ArrayMask.of(search.map(c, percent / 100)) for c in classes}
            row = {"map %": percent, "method": method, "passes": passes}
            rows.append(row | quality(maps, model, spec.fill_for(), *unseen))
            if start is ours:
                shuffled = {c: Band.parse(f"{band}_random{c}") for c, band in maps.items()}
                row |= {"method": "random", "passes": 0}
                rows.append(row | quality(shuffled, model, spec.fill_for(), *unseen))
    print(f"{spec.name}: searched on {len(seen[1]):,} images, and tested on {len(unseen[1]):,}.")
    print_table(pd.DataFrame(rows).sort_values(["map %", "method"]))


if __name__ == "__main__":
    with disable_tf32():
        main()
