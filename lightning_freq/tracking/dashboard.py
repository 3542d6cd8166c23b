"""A ready W&B workspace for the runs of a project."""

import re
from typing import Any

import wandb

from lightning_freq.errors import InputError, RunError
from lightning_freq.tracking.tracker import WandbConfig
from lightning_freq.tracking.wandb_media import BUDGET_CHART, EXAMPLES, RADIUS_CHART


def build_workspace(entity: str, project: str) -> Any:
    try:
        import wandb_workspaces.reports.v2 as panels
        from wandb_workspaces import workspaces
    except ImportError as error:
        raise InputError(
            'the dashboard needs its extra: pip install ".[dashboard]" in the lightning_freq '
            "checkout."
        ) from error

    def by_epoch(title: str, *keys: str, prefix: str | None = None) -> Any:
        pattern = prefix and f"^{re.escape(prefix)}"
        return panels.LinePlot(title=title, x="epoch", y=list(keys), metric_regex=pattern)

    def logged_chart(key: str, title: str, axis: str) -> Any:
        return panels.CustomChart(
            query={"summaryTable": {"tableKey": f"{key}_table"}},
            chart_name="wandb/lineseries/v0",
            chart_fields={"step": "step", "lineKey": "lineKey", "lineVal": "lineVal"},
            chart_strings={"title": title, "xname": axis},
        )

    attacks = ("val/attack_in", "val/attack_out")
    sections = {
        "Bands": [
            by_epoch("Top-1 through each band", prefix="band/"),
            by_epoch("Top-1 on the training band", "val/top1"),
            by_epoch("Top-1 through low-pass bands", prefix="band/lp"),
            by_epoch("Top-1 through high-pass bands", prefix="band/hp"),
            by_epoch("Top-1 through band-pass bands", prefix="band/bp"),
            logged_chart(RADIUS_CHART, "Top-1 against radius", "radius (cycles per image)"),
            by_epoch("Mean radius of the input gradient", "gradient/mean_radius"),
        ],
        "Attacks": [
            by_epoch("Attacked inside and outside the band", *attacks),
            panels.ScatterPlot(title="F∈-PGD against F∉-PGD", x=attacks[0], y=attacks[1]),
            logged_chart(BUDGET_CHART, "Top-1 against ε", "ε × 255"),
            by_epoch("Median distance in each band", prefix="distance/"),
            panels.MediaBrowser(media_keys=[EXAMPLES]),
        ],
        "Runs side by side": [
            panels.BarPlot(title="Clean and attacked top-1", metrics=["val/top1", *attacks]),
            panels.RunComparer(diff_only="split"),
        ],
        "Training": [
            panels.LinePlot(title=key, x="step", y=[key])
            for key in ("train/loss", "train/lr", "train/images_per_second")
        ],
    }
    return workspaces.Workspace(
        name="lightning_freq",
        entity=entity,
        project=project,
        sections=[workspaces.Section(name=k, panels=v, is_open=True) for k, v in sections.items()],
    )


def save_dashboard(config: WandbConfig) -> str:
    """Returns the workspace's address."""
    config = config.placed()
    if not wandb.login(prompt=False, verify=False):
        raise InputError("saving a dashboard needs a W&B account. Run `wandb login` first.")
    try:
        entity = config.entity or str(wandb.Api().default_entity)
        return str(build_workspace(entity, str(config.project)).save().url)
    except wandb.Error as error:
        raise RunError(f"W&B did not save the dashboard: {error}") from error
