"""`make test-gpu`: the CUDA tests and the benchmarks, in one table for a bug report."""

import argparse
import platform
import signal
import subprocess
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from xml.etree import ElementTree

import torch

from benchmarks.rows import Row, markdown
from lightning_freq.distributed.launch import check_gpu, choose_accelerator
from lightning_freq.errors import InputError

_CHECKOUT = Path(__file__).parents[1]
_TEST_SECONDS = 420
FAILED = "FAILED"

Line = tuple[str, str]


def machine() -> list[Line]:
    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return [
        ("System", f"{platform.platform()}, Python {platform.python_version()}"),
        ("torch", f"{torch.__version__}, CUDA {torch.version.cuda}"),
        ("cuDNN", str(torch.backends.cudnn.version())),
        *((name, version(name)) for name in ("torchvision", "lightning", "timm")),
        ("Driver", _output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")),
        ("GPUs", ", ".join(names)),
        ("Commit", _output("git", "describe", "--always", "--dirty")),
    ]


def run_tests(selection: Sequence[str]) -> list[Line]:
    """A line for each test, and one for pytest itself, which fails if it was cut short."""
    with TemporaryDirectory() as scratch:
        report = Path(scratch, "report.xml")
        command = [sys.executable, "-m", "pytest", "-q", f"--junitxml={report}", *selection]
        command.append("--continue-on-collection-errors")
        process = subprocess.Popen(command, cwd=_CHECKOUT, stdout=sys.stderr)
        try:
            status = process.wait(_TEST_SECONDS)
            verdict = f"{FAILED} with exit status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            # Interrupted, pytest still reports the tests that have ended.
            process.send_signal(signal.SIGINT)
            process.wait()
            verdict = f"{FAILED}: stopped after {_TEST_SECONDS} seconds"
        cases = ElementTree.parse(report).findall(".//testcase[@name]") if report.exists() else []
    return [*((case.attrib["name"], _outcome(case)) for case in cases), ("pytest", verdict)]


def benchmark_line(row: Row) -> Line:
    cells = row.cells()
    work = cells.pop("Work")
    parts = [f"{name} = {cell}" for name, cell in cells.items() if cell]
    parts += [f"{gain['Source of gain']} = {gain['Speed-up']}" for gain in row.gains()]
    return work, f"{FAILED if row.faults() else 'passed'}. {'; '.join(parts)}"


def _outcome(case: ElementTree.Element) -> str:
    for tag, word in (("failure", FAILED), ("error", FAILED), ("skipped", "skipped")):
        if (found := case.find(tag)) is not None:
            reason = found.get("message", "").partition("\n")[0]
            return f"{word}: {reason[:200]}"
    return "passed"


def _output(*command: str) -> str:
    try:
        text = subprocess.check_output(command, cwd=_CHECKOUT, text=True, stderr=subprocess.DEVNULL)
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
    return text.partition("\n")[0]


def main() -> int:
    try:
        choose_accelerator("cuda")
        check_gpu(0, 1)
    except InputError as error:
        sys.exit(f"These checks need a GPU. {error}")
    # Only now, since timm and Lightning take seconds to load.
    from benchmarks.parts import add_options, measure

    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_gpu", description=__doc__)
    add_options(parser)
    given = parser.parse_args()
    lines = machine()
    try:
        lines += run_tests(["-m", "cuda"])
        for row in measure(given, "cuda"):
            lines.append(benchmark_line(row))
    finally:
        print(f"\n{markdown([{'Check': check, 'Result': result} for check, result in lines])}")
    return int(any(result.startswith(FAILED) for _, result in lines))


if __name__ == "__main__":
    raise SystemExit(main())
