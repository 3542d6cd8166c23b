"""The command line. Each command imports what it needs, so that `--help` is instant."""

import argparse
import io
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_freq.errors import (
    EXIT_BAD_INPUT,
    EXIT_FAILED,
    InputError,
    Interrupted,
    ResultWarning,
    RunError,
)

if TYPE_CHECKING:
    from lightning_freq.config import Config

log = logging.getLogger("lightning_freq")


def main(argv: Sequence[str] | None = None) -> int:
    if sys.platform == "win32":
        print("error: lightning_freq needs Linux or macOS. On Windows, use WSL.", file=sys.stderr)
        return EXIT_FAILED
    from lightning_freq.distributed import signals

    arguments = _arguments(sys.argv[1:] if argv is None else argv)
    _quieten()
    try:
        with signals.exiting():
            return arguments.command(arguments) or 0
    except (InputError, RunError, OSError) as error:
        # Where Python leaves an error that ends a program. A study reads it there.
        sys.last_value = error
        print(f"error: {error}", file=sys.stderr)
        return EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_FAILED
    except (Interrupted, KeyboardInterrupt) as error:
        stop = error if isinstance(error, Interrupted) else Interrupted(by_user=True)
        print(stop.farewell, file=sys.stderr)
        return stop.status


def _arguments(words: Sequence[str]) -> argparse.Namespace:
    parser = _parser()
    # Settings may stand on both sides of an option, which argparse alone does not allow.
    arguments, rest = parser.parse_known_args(words)
    # `wandb agent` writes a setting as --key=value.
    rest = [re.sub(r"^--(?=[\w.]+=)", "", word) for word in rest]
    if rest and (not hasattr(arguments, "settings") or any(word[:1] == "-" for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}. Settings are typed key=value.")
    arguments.settings = [*getattr(arguments, "settings", []), *rest]
    return arguments


def _train(arguments: argparse.Namespace) -> None:
    config = _config(arguments)
    if config.data.path is None and config.data.builtin is None and not _has_preset(arguments):
        log.info("No data and no preset were given, so the demo preset runs.")
        arguments.config.insert(0, "demo")
        config = _config(arguments)
    # After the settings are checked, since Lightning and timm take seconds to load.
    from lightning_freq.commands.train import train

    train(config)


def _eval(arguments: argparse.Namespace) -> None:
    config = _config(arguments)
    from lightning_freq.commands.evaluate import evaluate

    evaluate(config)


def _study(arguments: argparse.Namespace) -> None:
    from lightning_freq.parsing import from_argument
    from lightning_freq.studies.definition import load_study
    from lightning_freq.studies.runner import list_runs, run_study

    study = load_study(arguments.name, arguments.config, [*map(from_argument, arguments.settings)])
    if arguments.list:
        list_runs(study)
    else:
        run_study(study, arguments.index, arguments.parallel)


def _resume(arguments: argparse.Namespace) -> None:
    from lightning_freq.commands.resume import resume
    from lightning_freq.parsing import from_argument
    from lightning_freq.store.run_folder import RunFolder
    from lightning_freq.studies.manifest import stored_study
    from lightning_freq.studies.runner import run_study

    folder = RunFolder(arguments.folder)
    if folder.is_study:
        study = stored_study(folder.path, [*map(from_argument, arguments.settings)])
        run_study(study, arguments.index, arguments.parallel)
    elif arguments.index is not None or arguments.parallel != 1:
        raise InputError(f"--index and --parallel are for a study, and {folder.path} is not one.")
    else:
        resume(folder.path, *arguments.settings)


def _status(arguments: argparse.Namespace) -> None:
    from lightning_freq.commands.status import print_status

    print_status(arguments.folder.expanduser())


def _report(arguments: argparse.Namespace) -> None:
    from lightning_freq.studies.report import redraw

    print(f"Report: {redraw(arguments.folder.expanduser(), export=arguments.export)}")


def _compare(arguments: argparse.Namespace) -> None:
    from lightning_freq.commands.compare import print_comparison

    print_comparison(*arguments.runs, out=arguments.out)


def _show(arguments: argparse.Namespace) -> None:
    from lightning_freq.commands.show import show

    print(f"Picture: {show(arguments.image.expanduser(), _config(arguments))}")


def _check(arguments: argparse.Namespace) -> int:
    from lightning_freq.commands.check import check

    return 0 if check(_config(arguments)) else EXIT_FAILED


def _dashboard(arguments: argparse.Namespace) -> None:
    from lightning_freq.tracking.dashboard import save_dashboard

    print(f"Dashboard: {save_dashboard(_config(arguments).wandb)}")


def _config(arguments: argparse.Namespace) -> "Config":
    from lightning_freq.config import load_config

    return load_config(*arguments.settings, files=arguments.config)


def _has_preset(arguments: argparse.Namespace) -> bool:
    return any(not Path(name).expanduser().is_file() for name in arguments.config)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="lightning-freq",
        description="Which frequencies a classifier uses, and which ones break it.",
        epilog="Settings layer as defaults, preset, file, command line. "
        "docs/settings.md lists them all.",
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(
        run: Callable[[argparse.Namespace], Any], summary: str, example: str = "", **named: Any
    ) -> argparse.ArgumentParser:
        name = run.__name__.lstrip("_")
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(command=run)
        for argument, (kind, text) in named.items():
            command.add_argument(argument, metavar=argument.upper(), type=kind, help=text)
        if example:
            command.add_argument(
                *("-c", "--config"),
                action="append",
                default=[],
                metavar="PRESET_OR_FILE",
                help="demo, cifar10, imagenette, imagenet or a YAML file; may be repeated",
            )
            command.add_argument(
                "settings", nargs="*", metavar="key=value", help=f"as in {example}"
            )
        return command

    add(_train, "retrain a model on one band, and attack it after each epoch", "band=lp65")
    add(
        _eval,
        "measure any model through bands and under attack",
        "model.name=resnet18.a1_in1k data.path=val eval.bands=lp10:70:10",
    )
    study = add(
        _study,
        "run what a study needs, then draw it",
        "data.path=imagenet study.seeds=0,1,2",
        name=(
            str,
            "band-retraining, band-sweep, band-attacks, robust-training, critical-band, "
            "shortcuts, remedies or a YAML file",
        ),
    )
    only = study.add_mutually_exclusive_group()
    only.add_argument("--list", action="store_true", help="list the runs, and start none")
    only.add_argument("--index", type=int, help="run only the runs with this index")
    resume = add(
        _resume,
        "continue a run or a study with the settings that it has stored",
        folder=(Path, "a training, an evaluation or a study"),
    )
    resume.add_argument(
        "settings", nargs="*", metavar="key=value", help="as in trainer.devices=2 data.path=moved"
    )
    resume.add_argument("--index", type=int, help="of a study, only the runs with this index")
    for command in (study, resume):
        command.add_argument(
            "--parallel", type=int, default=1, metavar="N", help="run N of a study's jobs at once"
        )
    add(
        _status,
        "say what is finished, running, stopped and failed, and how much time is left",
        folder=(Path, "a run, a study or a folder of them"),
    )
    report = add(_report, "redraw report.html", folder=(Path, "a run, a study or a folder of runs"))
    report.add_argument(
        "--export", action="store_true", help="also write PDF, SVG, PNG, CSV and LaTeX files"
    )
    compare = add(_compare, "set runs against the first, in pairs on the same images")
    compare.add_argument("runs", nargs="+", metavar="RUN", type=Path, help="or a folder of runs")
    compare.add_argument("--out", type=Path, help="a folder for report.html, CSV and LaTeX files")
    add(
        _show,
        "draw an image through each band and under each attack, and what made its prediction",
        "eval.bands=lp10,hp30 model.name=resnet18.a1_in1k out=picture.png",
        image=(Path, "an image file"),
    )
    add(_check, "scan a data set for faults before a run", "data.path=imagenet band=hp65")
    add(_dashboard, "save a ready workspace to W&B", "wandb.entity=my-team")
    return parser


_NOISY = ("lightning.", "timm.", "torch.distributed.")


class _QuietLibraries(logging.Logger):
    def isEnabledFor(self, level: int) -> bool:
        is_noisy = self.name.startswith(_NOISY)
        return super().isEnabledFor(level) and (level >= logging.ERROR or not is_noisy)


def _quieten() -> None:
    """Show our own messages and warnings. PYTHONWARNINGS brings back the rest."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A path that is not UTF-8 is printed as its own bytes.
        sys.stdout.reconfigure(errors="surrogateescape")
    if not log.handlers:
        log.addHandler(logging.StreamHandler(sys.stdout))
    log.setLevel(logging.INFO)
    log.propagate = False
    # Lightning's modules set their own levels and handlers when imported, so silence them here.
    logging.setLoggerClass(_QuietLibraries)
    # A study's run starts with the libraries loaded.
    for name, logger in logging.root.manager.loggerDict.items():
        if name.startswith(_NOISY) and isinstance(logger, logging.Logger):
            logger.setLevel(logging.ERROR)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
    if not sys.warnoptions:
        seen: set[str] = set()

        def show(message: Warning | str, category: type[Warning], *_: object) -> None:
            if category is ResultWarning and str(message) not in seen:
                seen.add(str(message))
                print(f"warning: {message}", file=sys.stderr)

        warnings.showwarning = show  # type: ignore[assignment]
