"""`make bench`: us and each peer, side by side."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import torch

from benchmarks import evaluating, training
from benchmarks.contest import Setup
from lightning_freq.data.classes import imagenet_classes
from lightning_freq.data.demo import DemoSource
from lightning_freq.reporting.terminal import print_table

PARTS = {
    "filter": training.filters,
    "attacks": evaluating.attacks,
    "sweep": evaluating.sweep,
    "training": training.training,
    "loading": training.loading,
}


def write_generated(root: Path) -> Path:
    """500 JPEG files of ImageNet's usual size."""
    source = DemoSource(500)
    for row in range(500):
        folder = root / imagenet_classes()[row % 10]
        folder.mkdir(exist_ok=True)
        source.draw(f"train/{row}").crop((0, 0, 500, 375)).save(folder / f"{row}.jpg", quality=92)
    return root


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--data", type=Path, help="500 or more images in WordNet-id class folders")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.data and not arguments.data.expanduser().is_dir():
        parser.error(f"{arguments.data} is not a folder")
    rows = []
    with TemporaryDirectory() as scratch:
        data = arguments.data.expanduser() if arguments.data else write_generated(Path(scratch))
        setup = Setup(data, arguments.data is not None, arguments.device, arguments.rounds)
        for part in arguments.only:
            print(f"Timing {part} on {setup.device}, with {torch.get_num_threads()} threads")
            for row in PARTS[part](setup):
                print(f"  {row.work}, beside {row.peer}: {row.cells()['speed-up [range]']}")
                rows.append(row)
    print_table(pd.DataFrame(row.cells() for row in rows))
    return int(any(row.cells()["agree"] == "NO" for row in rows))


if __name__ == "__main__":
    raise SystemExit(main())
