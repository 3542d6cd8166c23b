"""Tables, charts and pictures as plain data for `wandb_writer.py`, within the client's limits."""

import base64
import hashlib
import logging
from typing import Any

import pandas as pd
from PIL import Image

from lightning_freq.report.pictures import png_bytes
from lightning_freq.results.aggregate import budget_curve
from lightning_freq.spectral import Band
from lightning_freq.store.records import Records

RADIUS_CHART = "charts/accuracy_against_radius"
BUDGET_CHART = "charts/accuracy_against_eps"
EXAMPLES = "examples"
RESULTS = "results"
MAX_TABLE_ROWS = 200_000

Media = dict[str, Any]
Lines = dict[str, list[tuple[float, float]]]

log = logging.getLogger(__name__)


def shortened(name: str, limit: int) -> str:
    """Cut a name to the limit, and end it with a digest so that two long names stay apart."""
    digest = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:6]
    return name if len(name) <= limit else f"{name[: limit - 7]}-{digest}"


def picture(image: Image.Image) -> Media:
    return {"kind": "picture", "png": base64.b64encode(png_bytes(image)).decode()}


def table(frame: pd.DataFrame) -> Media:
    if len(frame) > MAX_TABLE_ROWS:
        log.warning(f"W&B gets the first {MAX_TABLE_ROWS:,} of a table's {len(frame):,} rows.")
    frame = frame.head(MAX_TABLE_ROWS)
    rows = frame.astype(object).where(frame.notna(), None).to_dict("split")["data"]
    return {"kind": "table", "columns": [str(name) for name in frame.columns], "data": rows}


def charts(records: Records, results: pd.DataFrame) -> dict[str, Media]:
    by_radius: Lines = {}
    for row in results[results["attack"] == "none"].to_dict("records"):
        band = Band.parse(row["band"])
        if band.series:
            by_radius.setdefault(band.series, []).append((band.radius, row["top1"]))
    by_budget: Lines = {}
    curves = budget_curve(records)
    # An L2 budget is on another scale. The table of results has it.
    for row in curves[curves["norm"] != "l2"].to_dict("records"):
        name = "{attack} in {attack_band} on {band}, {placement}".format_map(row)
        if row["variant"]:
            name += f", {row['variant']}"
        by_budget.setdefault(name, []).append((255 * row["budget"], row["top1"]))
    drawn = {
        RADIUS_CHART: _lines(by_radius, "Top-1 against radius", "radius (cycles per image)"),
        BUDGET_CHART: _lines(by_budget, "Top-1 against ε", "ε × 255"),
    }
    return {key: chart for key, chart in drawn.items() if chart["keys"]}


def _lines(lines: Lines, title: str, axis: str) -> Media:
    return {
        "kind": "lines",
        "xs": [[x for x, _ in sorted(points)] for points in lines.values()],
        "ys": [[y for _, y in sorted(points)] for points in lines.values()],
        "keys": list(lines),
        "title": title,
        "xname": axis,
    }
