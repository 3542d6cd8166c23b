"""Mirrors a run's numbers to W&B. It never prompts, and no failure of it ends a run."""

import logging
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import wandb
from PIL import Image

from lightning_freq.errors import check_choice
from lightning_freq.reporting.results import budget_curve
from lightning_freq.spectral import Band
from lightning_freq.store.metrics import Logged
from lightning_freq.store.records import Records

RADIUS_CHART = "charts/accuracy_against_radius"
BUDGET_CHART = "charts/accuracy_against_eps"
EXAMPLES = "examples"
RESULTS = "results"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WandbConfig:
    mode: str = "auto"
    """`online`, `offline` or `disabled`. `auto` follows WANDB_MODE if that is set, and is
    otherwise online if you are logged in."""
    project: str = "lightning-freq"
    """The W&B project."""
    entity: str | None = None
    """The W&B user or team."""
    group: str | None = None
    """The W&B group. A study sets it to its own name."""
    tags: list[str] = field(default_factory=list)
    """W&B tags, besides the band."""

    def __post_init__(self) -> None:
        check_choice("wandb.mode", self.mode, ("auto", "online", "offline", "disabled"))


class Tracker:
    def __init__(self, config: WandbConfig, folder: Path) -> None:
        self._config, self._folder = config, folder
        self._run: Any = None

    def start(self, run_id: str, kind: str, settings: Mapping[str, Any], tags: list[str]) -> None:
        mode = self._config.mode
        mode = os.environ.get("WANDB_MODE", mode).lower() if mode == "auto" else mode
        if mode == "disabled":
            return
        options: dict[str, Any] = {
            "id": run_id,
            "name": self._folder.resolve().name,
            # W&B's helper process may have another working directory.
            "dir": self._folder.resolve(),
            "job_type": kind,
            "config": dict(settings),
            "project": self._config.project,
            "entity": self._config.entity,
            "group": self._config.group,
            "tags": [*tags, *self._config.tags],
        }
        with self._guarded():
            quiet: dict[str, Any] = {"silent": True, "console": "off", "init_timeout": 30}
            wandb.setup(wandb.Settings(**quiet))
            if mode != "offline":
                self._run = _try_online(options, asked=mode == "online")
            if self._run is None:
                self._run = wandb.init(mode="offline", reinit="create_new", **options)
            self._run.define_metric("*", step_metric="epoch")
            self._run.define_metric("train/*", step_metric="step")

    def log(self, logged: Logged, media: Mapping[str, Any] | None = None) -> None:
        """A row's place follows from its moment, so a resumed run can offer all its rows again."""
        place = 2 * logged.step + (not logged.is_training)
        with self._guarded():
            if self._run is not None and place >= self._run.step:
                row = {"epoch": logged.epoch, "step": logged.step, **logged.values, **(media or {})}
                self._run.log(row, step=place, commit=True)

    def log_evaluation(
        self, logged: Logged, records: Records, results: pd.DataFrame, picture: Image.Image | None
    ) -> None:
        if self._run is None:
            return
        media: dict[str, Any] = {}
        with self._guarded():
            media = _charts(records, results) | {RESULTS: _table(results)}
            if picture is not None:
                media[EXAMPLES] = wandb.Image(picture)
        self.log(logged, media)

    def log_summary(
        self, tables: Mapping[str, pd.DataFrame], charts: Iterable[tuple[str, Image.Image]]
    ) -> None:
        with self._guarded():
            if self._run is not None:
                media = {f"figures/{name}": wandb.Image(picture) for name, picture in charts}
                self._run.log(media | {f"tables/{k}": _table(v) for k, v in tables.items()})

    def finish(self, *, failed: bool = False) -> None:
        with self._guarded():
            if self._run is not None:
                run, self._run = self._run, None
                folder = shlex.quote(os.path.relpath(Path(run.dir).parent))
                where = f"is offline. To upload: wandb sync {folder}" if run.offline else run.url
                run.finish(exit_code=int(failed))
                log.info(f"W&B {where}")

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            log.warning(f"W&B failed and is off from here on: {error}. The run folder has it all.")


def _try_online(options: Mapping[str, Any], *, asked: bool) -> Any:
    try:
        if wandb.login(prompt=False, verify=False):
            return wandb.init(mode="online", resume="allow", reinit="create_new", **options)
        if asked:
            log.warning("W&B has no login, so it logs offline. Run `wandb login` to change that.")
    except Exception as error:
        log.warning(f"W&B could not be reached, so it logs offline: {error}")
    return None


def _table(frame: pd.DataFrame) -> Any:
    return wandb.Table(dataframe=frame.astype(object).where(frame.notna(), None))


def _charts(records: Records, results: pd.DataFrame) -> dict[str, Any]:
    by_radius: dict[str, list[tuple[float, float]]] = {}
    for row in results[results["attack"] == "none"].to_dict("records"):
        band = Band.parse(row["band"])
        if band.kind != "full":
            by_radius.setdefault(band.kind, []).append((band.radius, row["top1"]))
    by_budget: dict[str, list[tuple[float, float]]] = {}
    for row in budget_curve(records).to_dict("records"):
        name = "{attack} in {attack_band} on {band}, {placement}".format_map(row)
        by_budget.setdefault(name, []).append((255 * row["budget"], row["top1"]))
    charts = {
        RADIUS_CHART: (by_radius, "Top-1 against radius", "radius (cycles per image)"),
        BUDGET_CHART: (by_budget, "Top-1 against ε", "ε × 255"),
    }
    return {
        key: wandb.plot.line_series(
            xs=[[x for x, _ in sorted(points)] for points in lines.values()],
            ys=[[y for _, y in sorted(points)] for points in lines.values()],
            keys=list(lines),
            title=title,
            xname=axis,
        )
        for key, (lines, title, axis) in charts.items()
        if lines
    }
