"""Mirrors a run's numbers to W&B. It never prompts, and no failure of it ends or stalls a run."""

import logging
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd
import yaml
from PIL import Image

from lightning_freq.errors import EXIT_UNFINISHED, Interrupted, check_choice, legible
from lightning_freq.store.metrics import Logged
from lightning_freq.store.records import Records
from lightning_freq.tracking import wandb_media
from lightning_freq.tracking.wandb_media import EXAMPLES, RESULTS, Media, shortened
from lightning_freq.tracking.wandb_process import ClientFailed, WandbProcess

DEFAULT_PROJECT = "lightning-freq"
# Short enough to save, finish and requeue within the notice that conf/train.sbatch asks for.
_SECONDS_TO_UPLOAD, _SECONDS_ONCE_STOPPED, _SECONDS_TO_WRITE = 45, 8, 120
_MAX_TAG, _MAX_NAME = 64, 128
_MODES = {"dryrun": "offline", "run": "online", "shared": "online"}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WandbConfig:
    mode: str = "auto"
    """`online`, `offline` or `disabled`. `auto` follows WANDB_MODE if that is set, and is
    otherwise online if you are logged in."""
    project: str | None = None
    """The W&B project. By default that of the run's earlier launches, or WANDB_PROJECT, or
    `lightning-freq`."""
    entity: str | None = None
    """The W&B user or team. By default that of the run's earlier launches, or WANDB_ENTITY."""
    group: str | None = None
    """The W&B group. By default WANDB_RUN_GROUP. A study sets it to its own name."""
    tags: list[str] = field(default_factory=list)
    """W&B tags, besides the band. By default WANDB_TAGS."""

    def __post_init__(self) -> None:
        check_choice("wandb.mode", self.mode, ("auto", "online", "offline", "disabled"))

    def placed(self, saved_config: Path | None = None) -> "WandbConfig":
        """Fill in project and entity: from the run's config.yaml, or else W&B's variables."""
        earlier = {}
        if saved_config is not None:
            with suppress(OSError, ValueError, yaml.YAMLError, LookupError, TypeError):
                earlier = dict(yaml.safe_load(saved_config.read_bytes())["wandb"])
        project = self.project or earlier.get("project") or os.environ.get("WANDB_PROJECT")
        entity = self.entity or earlier.get("entity") or os.environ.get("WANDB_ENTITY")
        return replace(self, project=project or DEFAULT_PROJECT, entity=entity or None)


def sweep_trial() -> str | None:
    """The id of the trial that `wandb agent` has started this process for."""
    # A user's own `wandb.init()` has taken the trial for itself.
    is_taken = getattr(sys.modules.get("wandb"), "run", None) is not None
    is_trial = os.environ.get("WANDB_SWEEP_ID") and not is_taken
    return os.environ.get("WANDB_RUN_ID") if is_trial else None


class Tracker:
    """Until `start`, and with W&B disabled, every method does nothing."""

    def __init__(self, config: WandbConfig, folder: Path) -> None:
        self._config, self._folder = config.placed(), folder
        self._client: WandbProcess | None = None
        self._mode = config.mode
        if self._mode == "auto":
            asked = os.environ.get("WANDB_MODE", "").lower()
            self._mode = _MODES.get(asked, asked or "auto")

    def start(self, run_id: str, kind: str, settings: Mapping[str, Any], tags: list[str]) -> None:
        if self._mode == "disabled":
            return
        with self._guarded():
            options = self._options(kind, tags)
            options |= {"id": run_id, "config": dict(settings), "argv": sys.argv}
            self._client = WandbProcess(_client_variables(options["project"], options["dir"]))
            self._client.send(options)
            self._client.start(self._mode)

    def log(self, logged: Logged, media: Mapping[str, Media] | None = None) -> None:
        """Log a row. Its W&B step follows from ours, so a row that is sent again is skipped."""
        place = 2 * logged.step if logged.is_training else 2 * logged.step + 1
        values = {name: float(value) for name, value in logged.values.items()}
        self._send(place, {"epoch": logged.epoch, "step": logged.step, **values}, media or {})

    def log_evaluation(
        self, logged: Logged, records: Records, results: pd.DataFrame, picture: Image.Image | None
    ) -> None:
        if self._client is None:
            return
        with self._guarded():
            media = wandb_media.charts(records, results) | {RESULTS: wandb_media.table(results)}
            if picture is not None:
                media[EXAMPLES] = wandb_media.picture(picture)
            self.log(logged, media)

    def log_summary(
        self, tables: Mapping[str, pd.DataFrame], charts: Iterable[tuple[str, Image.Image]]
    ) -> None:
        if self._client is None:
            return
        with self._guarded():
            media = {f"figures/{_key(k)}": wandb_media.picture(image) for k, image in charts}
            media |= {f"tables/{_key(k)}": wandb_media.table(rows) for k, rows in tables.items()}
            self._send(None, {}, media)

    def finish(self, error: BaseException | None = None) -> None:
        """`error` is what ended the run early. A sweep queues a preempted trial again."""
        if self._client is None:
            return
        with self._guarded():
            stop = error if isinstance(error, Interrupted) else None
            exit_code = stop.status if stop else int(error is not None)
            self._client.send({"exit_code": exit_code, "preempted": exit_code == EXIT_UNFINISHED})
            where = self._wait(self._client)
            if "url" in where:
                log.info(f"W&B {where['url']}")
            else:
                folder = shlex.quote(os.path.relpath(where["folder"]))
                log.info(f"W&B is offline. To upload: wandb sync {folder}")
        self._close()

    def _options(self, kind: str, tags: list[str]) -> dict[str, Any]:
        config, given, folder = self._config, os.environ.get, self._folder.resolve()
        project = shortened(re.sub(r"[/\\#?%:]", "-", str(config.project)), _MAX_NAME)
        if project != config.project:
            log.warning(f'W&B does not allow the project "{config.project}", so it is "{project}".')
        tags = [
            tag.strip() for tag in (*tags, *(config.tags or given("WANDB_TAGS", "").split(",")))
        ]
        group = config.group or given("WANDB_RUN_GROUP")
        return {
            "project": project,
            "entity": config.entity,
            "group": shortened(group, _MAX_NAME) if group else None,
            "name": shortened(given("WANDB_NAME") or legible(folder.name), _MAX_NAME),
            "job_type": shortened(given("WANDB_JOB_TYPE") or kind, _MAX_TAG),
            "tags": list(dict.fromkeys(shortened(tag, _MAX_TAG) for tag in tags if tag)),
            "dir": os.path.abspath(given("WANDB_DIR") or folder),
        }

    def _send(self, place: int | None, numbers: dict[str, Any], media: Mapping[str, Media]) -> None:
        if self._client is None:
            return
        with self._guarded():
            self._client.send({"place": place, "numbers": numbers, "media": media})
            try:
                self._client.check()
            except ClientFailed as error:
                self._go_offline(self._client, error)

    def _wait(self, client: WandbProcess) -> dict[str, str]:
        if self._mode != "offline":
            asked = float(os.environ.get("WANDB_FINISH_TIMEOUT") or 0)
            try:
                return client.wait(asked or _SECONDS_TO_UPLOAD, asked or _SECONDS_ONCE_STOPPED)
            except ClientFailed as error:
                self._go_offline(client, error)
        return client.wait(_SECONDS_TO_WRITE, _SECONDS_TO_WRITE)

    def _go_offline(self, client: WandbProcess, cause: ClientFailed) -> None:
        if self._mode == "offline":
            raise cause
        log.warning(f"W&B is not online, so the whole log is written offline: {cause}")
        if "deleted" in str(cause):
            log.warning("W&B never takes a deleted run's id again. Give `wandb sync` a new --id.")
        self._mode = "offline"
        client.start("offline")

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._close()
            log.warning(f"W&B failed and is off from here on: {error}. The run folder has it all.")

    def _close(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            with suppress(OSError):
                client.close()


def _key(name: str) -> str:
    """The key of a picture or table becomes part of a file's name and of an artifact's."""
    return shortened(re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII), _MAX_TAG)


def _client_variables(project: str, folder: str) -> dict[str, str]:
    """The client's environment, without variables that we override or the user's run owns."""
    dropped = {"WANDB_SERVICE", "WANDB_MODE", "WANDB_TAGS", "WANDB_RESUME", "WANDB_SILENT"}
    if getattr(sys.modules.get("wandb"), "run", None) is not None:
        # In a sweep the client takes the sweep's run, whatever id it is given.
        dropped |= {"WANDB_SWEEP_ID", "WANDB_SWEEP_PARAM_PATH", "WANDB_LAUNCH"}
    kept = {name: value for name, value in os.environ.items() if name not in dropped}
    # Tables wait here for their upload, so an offline log can be synced from another machine.
    return {"WANDB_DATA_DIR": os.path.join(folder, "wandb")} | kept | {"WANDB_PROJECT": project}
