"""The page of an explanation: the rings that count for each prediction, and the control."""

import pandas as pd
from PIL import Image
from torch import Tensor

from lightning_freq.report import charts
from lightning_freq.report.page import Figure, Finding, Page

_COLUMNS = {
    "output": "logit",
    "output_of_top": "only the top bins",
    "output_without_top": "without them",
    "output_without_random": "without random ones",
}


def attribution_page(table: pd.DataFrame, rings: Tensor, picture: Image.Image) -> Page:
    """For an explanation's table, its N×R totals by ring, and its picture."""
    names = [f"{row}: {name}" for row, name in enumerate(table["class"])]
    totals = pd.DataFrame(rings.numpy(), pd.Index(names, name="image"))
    curves = totals.rename_axis(columns="radius").stack().rename("attribution").reset_index()
    drawn = curves[curves["image"].isin(names[: charts.MAX_COLOURS])]
    logits = table[list(_COLUMNS)].rename(columns=_COLUMNS).map("{:.2f}".format)
    logits.insert(0, "image", names)
    logits.insert(2, "top bins", table["top_bins"])
    figures = [
        Figure(
            "attributions",
            "What each ring adds to the prediction",
            "Each ring's part of the class's logit, by integrated gradients from a flat image. A "
            "ring below zero counts against the class. At most the first "
            f"{charts.MAX_COLOURS} images are drawn.",
            curves,
            charts.lines(drawn, "radius", "attribution", colour="image", points=False),
        ),
        Figure(
            "attribution-maps",
            "The map of each image",
            "The top bins are the fewest that hold half of the positive attribution.",
            picture=picture,
        ),
        Figure(
            "attribution-control",
            "The control",
            "Trust a map only where the logit is clearly lower without its top bins than without "
            "as many random ones at the same radii.",
            logits,
            numbers=table,
        ),
    ]
    return Page("Which frequencies made each prediction", {}, [], figures, _findings(table))


def _findings(table: pd.DataFrame) -> list[Finding]:
    radii = table["top_radius"].tolist()
    if min(radii) == max(radii):
        where = f"lies at radius {radii[0]}"
    else:
        where = f"lies between radius {min(radii)} and {max(radii)}, depending on the image"
    passed = int((table["output_without_top"] < table["output_without_random"]).sum())
    control = (
        f"In {passed} of {len(table)} images, taking the top bins away lowers the logit more than "
        "taking as many random ones."
    )
    return [
        Finding(f"The ring that adds most to the logit {where}.", "attributions", "attribution"),
        Finding(control, "attribution-control", "control"),
    ]
