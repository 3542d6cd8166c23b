"""`make bench-scale`: start-up and evaluation on ten times the files. Linux only."""

import argparse
import io
import multiprocessing
import os
import re
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
from PIL import Image
from torch import nn

from benchmarks.contest import peak_megabytes
from lightning_freq import BandDataModule, evaluate, load_config
from lightning_freq.data.classes import imagenet_classes
from lightning_freq.reporting.terminal import print_table


def write_links(root: Path, count: int) -> None:
    """ImageNet's tree, whose every file is a link to one small image."""
    root.mkdir()
    Image.effect_noise((64, 48), 40).save(root / ".image.jpg")
    for split, each in (("train", count // 1000), ("val", max(1, count // 25_600))):
        for name in imagenet_classes():
            (root / split / name).mkdir(parents=True)
            for number in range(each):
                os.symlink("../../.image.jpg", f"{root}/{split}/{name}/{name}_{number}.JPEG")
    time.sleep(2)  # The index does not trust a folder that has only just changed.


def memory(field: str, process: object = "self") -> float:
    text = Path(f"/proc/{process}/smaps_rollup").read_text()
    return int(re.findall(rf"^{field}:\s+(\d+)", text, re.M)[0]) * 1024 / 1e6


def start(root: Path) -> dict[str, float]:
    """What `train` does with the data before its first step, and then 100 batches."""
    before, began = memory("Rss"), time.perf_counter()
    data = BandDataModule(root, size=32, batch_size=64, workers=1)
    for images in data.splits:
        images.fingerprint()
    found = {"seconds": time.perf_counter() - began, "added MB": memory("Rss") - before}
    for _ in zip(range(100), data.train_dataloader(), strict=False):
        (worker,) = multiprocessing.active_children()
        found["worker's own MB"] = memory("Private_Dirty", worker.pid)
    return found


def evaluation(root: Path, images: int) -> dict[str, float]:
    """30 conditions on a linear model, so that all the time and memory is the tool's own."""
    warnings.simplefilter("ignore")
    model = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 1000))
    settings = [f"data.path={root}/train", "data.size=32", "eval.bands=lp1:15:1,hp1:14:1"]
    settings += [f"eval.limit={images}", f"out={root}/.run{images}", "wandb.mode=disabled"]
    began = time.perf_counter()
    with redirect_stdout(io.StringIO()):
        evaluate(load_config(*settings), model)
    return {"seconds": time.perf_counter() - began, "peak MB": peak_megabytes()}


def fresh(measure: Callable[..., dict[str, float]], *arguments: object) -> dict[str, str]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return {k: f"{v:.1f}" for k, v in pool.submit(measure, *arguments).result().items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scale", description=__doc__)
    parser.add_argument("--files", type=int, default=1_280_000)
    files, rows = parser.parse_args().files, []
    with TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        for count in (files // 10, files):
            root = Path(scratch, str(count))
            write_links(root, count)
            for work in ("first start", "later start"):
                rows.append({"work": work, "images": count} | fresh(start, root))
        for count in (files // 256, files * 10 // 256):
            measured = fresh(evaluation, Path(scratch, str(files // 10)), count)
            rows.append({"work": "eval, 30 conditions", "images": count} | measured)
    print_table(pd.DataFrame(rows).fillna(""))


if __name__ == "__main__":
    main()
