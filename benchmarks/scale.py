"""`make bench-scale`: start-up, evaluation and reports at ten times the size. Linux only."""

import argparse
import io
import multiprocessing
import os
import re
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pyarrow as pa
from PIL import Image
from torch import nn

from benchmarks.contest import peak_megabytes
from lightning_freq import BandDataModule, evaluate, load_config
from lightning_freq.data.classes import imagenet_classes
from lightning_freq.data.image_set import MEASURED_BYTES, TRAINING_BYTES, checksums, ids_to_checksum
from lightning_freq.parsing import from_argument
from lightning_freq.report.page import Page
from lightning_freq.report.report import folder_page
from lightning_freq.report.terminal import print_table
from lightning_freq.results.aggregate import clean_key
from lightning_freq.results.keys import Key
from lightning_freq.spectral import parse_bands
from lightning_freq.store.records import SCHEMA, RecordInfo, Records, concatenated
from lightning_freq.store.run_folder import RunFolder
from lightning_freq.studies.definition import load_study
from lightning_freq.studies.manifest import note_accepted, write_manifest
from lightning_freq.studies.report import study_page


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


def start(root: Path, is_first: bool) -> dict[str, float]:
    """What `train` does with the data before its first step, and then 100 batches."""
    before, began = memory("Rss"), time.perf_counter()
    data = BandDataModule(root, size=32, batch_size=64, workers=1)
    for images, budget in zip(data.splits, (TRAINING_BYTES, MEASURED_BYTES), strict=True):
        images.fingerprint()
        checksums(images, images.ids.to_pylist() if is_first else ids_to_checksum(images, budget))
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
    settings += ["model.normalisation=none", "data.class_order=imagenet"]
    began = time.perf_counter()
    with redirect_stdout(io.StringIO()):
        evaluate(load_config(*settings), model)
    return {"seconds": time.perf_counter() - began, "peak MB": peak_megabytes()}


def write_study(folder: Path, runs: int) -> None:
    """A finished study. Each made-up run has 50,000 images in 1,000 classes and 30 conditions."""
    figures = "figures: [sweep]"
    groups = "{sweep: {each: models, eval: {model.name: '{item}'}}}"
    models = [f"model{number}" for number in range(runs)]
    folder.mkdir()
    (folder / "study.yaml").write_text(f"study: {{models: {models}}}\nruns: {groups}\n{figures}")
    settings = [from_argument(text) for text in (f"out={folder}", f"data.path={folder}")]
    study = load_study(str(folder / "study.yaml"), [], settings)
    write_manifest(study)
    for seed, planned in enumerate(study.runs):
        run = RunFolder(folder / planned.name)
        made_up_records(seed).write(run.records)
        run.begin({"command": "eval"}, "", {})
        run.update_manifest(finished=True)
        note_accepted(run.path, planned.request, planned.model)


def made_up_records(seed: int, images: int = 50_000) -> Records:
    generator, labels = np.random.default_rng(seed), np.arange(images) % 1000
    ids = pa.array([f"n{label:08}/ILSVRC2012_val_{i:08}.JPEG" for i, label in enumerate(labels)])
    conditions = [clean_key(str(band)) for band in parse_bands("full,lp10:110:10,hp10:100:10")]
    conditions += [
        Key("full", method, band, "filter_first", 1 / 255, 10, "linf", "", "attack")
        for method in ("fpgd", "strict")
        for band in ("full", "lp30", "hp30", "bp15-30")
    ]
    tables = []
    for place, key in enumerate(conditions):
        right = generator.random(images) < 0.8 - 0.02 * place
        columns = {name: pa.repeat(value, images) for name, value in key._asdict().items()}
        columns |= {"epoch": pa.repeat(0, images), "image": ids, "label": labels, "rank": 2 - right}
        columns["prediction"] = np.where(right, labels, generator.integers(1000, size=images))
        columns["confidence"] = generator.random(images)
        if key.steps:
            columns["fooled_step"] = np.where(right, -1, generator.integers(11, size=images))
            columns |= {name: generator.random(images) for name in ("linf", "l2", "leak")}
        tables.append(pa.table(columns).cast(pa.schema(map(SCHEMA.field, columns))))
    info = RecordInfo(classes=imagenet_classes(), curves=["fpgd"], bounded=["fpgd", "strict"])
    return Records(concatenated(tables), info)


def report(page_of: Callable[[Path], Page], folder: Path) -> dict[str, float]:
    began = time.perf_counter()
    page_of(folder).write(folder / "report.html")
    return {"seconds": time.perf_counter() - began, "peak MB": peak_megabytes()}


def reports(scratch: Path) -> Iterator[dict[str, object]]:
    for runs in (2, 16):
        folder = scratch / f"study{runs}"
        # In another process, whose peak of memory the measured ones do not inherit.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            pool.submit(write_study, folder, runs).result()
        for kind, page_of in (("folder", folder_page), ("study", study_page)):
            work = {"work": f"report of a {kind} of {runs} runs", "images": 50_000}
            yield work | fresh(report, page_of, folder)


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
                measured = fresh(start, root, work == "first start")
                rows.append({"work": work, "images": count} | measured)
        for count in (files // 256, files * 10 // 256):
            measured = fresh(evaluation, Path(scratch, str(files // 10)), count)
            rows.append({"work": "eval, 30 conditions", "images": count} | measured)
        rows += reports(Path(scratch))
    print_table(pd.DataFrame(rows).fillna(""))


if __name__ == "__main__":
    main()
