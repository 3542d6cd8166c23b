"""Clean images through each band: what the model needs, and what is enough for it."""

from collections.abc import Iterator, Sequence

import pandas as pd

from lightning_freq.report import charts
from lightning_freq.report.findings import (
    border_share,
    border_text,
    fall_text,
    falls,
    is_high,
    lead_over_guessing,
    periodic,
)
from lightning_freq.report.page import Figure, Finding
from lightning_freq.report.sections.base import Section, accuracy_chart
from lightning_freq.report.tables import accuracy_columns, for_reading, per_cent, with_interval
from lightning_freq.results.aggregate import TOP1, clean_key
from lightning_freq.results.keys import CLEAN
from lightning_freq.results.run import Run, stacked
from lightning_freq.results.statistics import ALPHA, Paired, paired
from lightning_freq.spectral import Band

_MAY_LOSE = 0.1
"""A band is enough if it keeps all but this share of the model's lead over guessing."""
_MOSTLY_BORDER = 0.25
"""From this share of its energy on, a high band is called enough only without its border."""
_GRADIENT_RING = 15


class Bands(Section):
    families = (CLEAN,)
    order = 10

    def tables(self, runs: Sequence[Run]) -> Iterator[Figure]:
        rows = self.rows(runs)
        if not len(rows):
            return
        columns = {
            "band": rows["band"],
            "bins %": per_cent(rows["bins_kept"], "{:.3g}"),
            "energy %": per_cent(rows["energy_kept"], "{:.3g}"),
            "border %": per_cent(rows["border_share"]),
            "images": rows["images"],
            **accuracy_columns(rows),
            "top-5 %": per_cent(rows["top5"]),
            "against the training band": with_interval(rows, "change", "+"),
        }
        caption = (
            "The model sees one band of each image. A band holds a share of the spectrum's bins, "
            "and of the images' energy. The change from the band that the model was trained on is "
            "in points, paired on the same images."
        )
        if rows["border_share"].notna().any():
            caption += (
                " The border is the share of the band's energy that comes from the jump between "
                "opposite edges of the image."
            )
        if "top1_subset" in rows:
            caption += " The subset's top-1 takes the answer among the data's own classes."
        table = for_reading(rows, columns, runs)
        yield Figure("bands", "Accuracy through each band", caption, table, numbers=rows)

    def figures(self, runs: Sequence[Run]) -> Iterator[Figure]:
        yield from radius_curves(runs)
        yield from other_bands(runs)
        yield from gradient_curves(runs)

    def findings(self, run: Run) -> Iterator[Finding]:
        yield from _needed_bands(run)
        yield from _sufficient_band(run)
        yield from _collapse(run)

    def metrics(self, run: Run) -> dict[str, float]:
        """`val/…` has the same meaning in every run, so that runs on different bands compare."""
        metrics: dict[str, float] = {}
        for row in run.clean.to_dict("records"):
            if row["band"] == run.info.band:
                names = ("top1", "top5", "top1_subset", "images")
                metrics |= {f"val/{name}": row[name] for name in names if name in row}
            metrics[f"band/{row['band']}"] = row["top1"]
        return metrics | _gradient_metrics(run)


def filtered_accuracy(runs: Sequence[Run]) -> pd.DataFrame:
    """Clean accuracy through each band that lies on an axis of radii, with its curve's name."""
    table = stacked(runs, lambda run: run.clean[["band", "bins_kept", *TOP1]])
    bands = [Band.parse(name) for name in table["band"]]
    table = table.assign(filter=[b.series for b in bands], radius=[b.radius for b in bands])
    return table.dropna(subset="filter")


def other_bands(runs: Sequence[Run]) -> Iterator[Figure]:
    table = stacked(runs, lambda run: run.clean[["band", "bins_kept", *TOP1]])
    table = table[~table["band"].isin(filtered_accuracy(runs)["band"])]
    if (table["band"] != "full").any():
        yield Figure(
            "masks",
            "Accuracy through other masks",
            "Top-1 through the bands that no single radius describes. Bars are 95% intervals.",
            table,
            accuracy_chart(table, "band"),
        )


def radius_curves(runs: Sequence[Run]) -> Iterator[Figure]:
    table = filtered_accuracy(runs)
    if len(table) > 1:
        colour, facet = ("run", "filter") if len(runs) > 1 else ("filter", None)
        if len(runs) > charts.MAX_COLOURS:
            colour, facet = "filter", "run"
        yield Figure(
            "radius",
            "Accuracy against radius",
            "Top-1 when the model sees only the frequencies below the radius (low-pass), only "
            "those above it (high-pass), or a ring around it (band-pass). Shading is the 95% "
            "interval.",
            table,
            charts.lines(table, "radius", colour=colour, facet=facet),
        )


def gradient_curves(runs: Sequence[Run]) -> Iterator[Figure]:
    """Several runs at their last epoch, or one run at up to four epochs."""
    table = stacked(runs, lambda run: run.gradients)
    if not len(table):
        return
    colour, last = "run", table.groupby("run")["epoch"].transform("max")
    if len(runs) == 1 and last.max() > 0:
        epochs = {int(last.max()) * third // 3 for third in range(4)}
        colour, table = "epoch", table[table["epoch"].isin(epochs)]
        table = table.assign(epoch=[f"after {epoch + 1}" for epoch in table["epoch"]])
    else:
        table = table[table["epoch"] == last].drop(columns="epoch")
    yield Figure(
        "gradient",
        "Spectrum of the input gradient",
        "Where the loss is most sensitive to a small change of the input: the share of the "
        "gradient's energy in each ring of width 1. Outer rings hold more bins. It is taken "
        "after any filter of the model's own.",
        table,
        charts.lines(table, "radius", "share", colour=colour, points=False)
        if len(runs) <= charts.MAX_COLOURS
        else charts.lines(table, "radius", "share", facet="run", points=False),
        is_aside=True,
    )


def _gradient_metrics(run: Run) -> dict[str, float]:
    spectrum = run.gradients[run.gradients["epoch"] == run.results["epoch"].max()]
    if spectrum.empty:
        return {}
    rings = spectrum.groupby(spectrum["radius"] // _GRADIENT_RING * _GRADIENT_RING)["share"].sum()
    return {
        "gradient/mean_radius": ((spectrum["radius"] + 0.5) * spectrum["share"]).sum(),
        **{f"gradient/bp{low}-{low + _GRADIENT_RING}": rings[low] for low in rings.index},
    }


def _needed_bands(run: Run) -> Iterator[Finding]:
    others = run.clean[run.clean["band"] != run.info.band]
    # Where a band's periodic control was measured, that speaks for it.
    others = others[~others["band"].map(periodic).isin(others["band"])]
    # Of the bands whose loss hurts, the one that takes least away says most.
    fallen = falls(others).sort_values("bins_kept", ascending=False, kind="stable")
    needs, controls = {}, []
    for row in fallen.to_dict("records") if run.info.band == "full" else ():
        band = Band.parse(row["band"]).plain
        missing = {
            "low-pass": f"from radius {band.radius:g} up",
            "high-pass": f"below radius {band.radius:g}",
            "band-stop": f"from radius {band.low:g} to {band.high:g}",
        }.get(band.series or "")
        if missing and band.series not in needs:
            needs[band.series] = f"those {missing} ({row['band']}) it falls {fall_text(row)}"
            if band.mean_gain and row["band"] == str(band):
                controls.append(periodic(row["band"]))
    if needs:
        text = "; without ".join(needs.values())
        text = f"The model needs these frequencies, counted in cycles per image: without {text}."
        if controls:
            text += (
                " Removing high frequencies also blurs opposite borders into each other. "
                f"Measure {' and '.join(controls)} to rule that out as the cause."
            )
        yield Finding(text, "bands", "needs")
    elif len(fallen):
        worst = others.sort_values("change").iloc[0]
        yield Finding(
            f"It does worse through {len(fallen)} of the {len(others)} other bands than through "
            f"{run.info.band}. The largest fall is through {worst['band']}, {fall_text(worst)}.",
            "bands",
            "needs",
        )


def _sufficient_band(run: Run) -> Iterator[Finding]:
    """The narrowest band that is enough, and any narrower one that may owe that to the border."""
    enough, of_border = _bands_that_are_enough(run), []
    for band, pair in enough.items():
        control = periodic(band)
        without = paired(run.correct(clean_key(band)), run.correct(clean_key(control)))
        gets = f"the model gets {pair.second:.1%}, against {pair.first:.1%}"
        if is_high(band) and without:
            if control not in enough:
                of_border.append(
                    f"Through {band} {gets}, but {without.second:.1%} without the images' border "
                    f"({control}). So these images do not show that the band itself is enough."
                )
        elif is_high(band) and border_share(run, band) >= _MOSTLY_BORDER:
            of_border.append(
                f"Through {band} {gets}. But {border_text(run, band)} Measure {control} to learn "
                "whether the band itself is enough."
            )
        else:
            share = run.clean.set_index("band")["bins_kept"][band]
            text = f"{band} alone is nearly enough: from {100 * share:.3g}% of the frequency bins"
            text += f" {gets}."
            if is_high(band):
                text += f" {border_text(run, band)} Measure {control} to leave it out."
            yield Finding(text, "bands", "enough")
            break
    if of_border:
        yield Finding(of_border[0], "bands", "border")


def _bands_that_are_enough(run: Run) -> dict[str, Paired]:
    """A test of non-inferiority: few images must not make every band look as good as all."""
    if (lead := lead_over_guessing(run)) is None:
        return {}
    shares = run.clean.set_index("band")["bins_kept"].sort_values(kind="stable")
    narrower = [band for band in shares.index[shares < shares[run.info.band]] if _removes(band)]
    reference, found = run.correct(clean_key(run.info.band)), {}
    for band in narrower:
        pair = paired(reference, run.correct(clean_key(band)), level=1 - ALPHA / len(narrower))
        if pair and pair.change.low > -_MAY_LOSE * lead.change.value:
            found[band] = pair
    return found


def _removes(name: str) -> bool:
    """A smooth mask only weakens the other frequencies, and lp8_periodic keeps the border's."""
    band = Band.parse(name)
    return band.plain.is_projection and not (band.is_periodic and band.mean_gain)


def _collapse(run: Run) -> Iterator[Finding]:
    """Backed by a test on the other classes' images: is the class named more often than usual?"""
    classes = run.per_class(CLEAN)
    flagged = classes[classes["collapsed"] & (classes["band"] != run.info.band)]
    if not len(flagged):
        return
    worst = flagged.sort_values("false_positive_rate").iloc[-1]
    others = run.labels.index[run.labels != worst["label"]]

    def is_named(band: str) -> pd.DataFrame:
        answers = run.per_image(clean_key(band), "prediction").reindex(others)
        return (answers == worst["label"]).where(answers.notna())

    pair = paired(is_named(run.info.band), is_named(worst["band"]))
    if pair and pair.change.value > 0 and pair.p_value * len(classes) < ALPHA:
        text = (
            f'Through {worst["band"]} the model answers "{worst["class"]}" for {pair.second:.0%} '
            f"of the other classes' images, against {pair.first:.0%} on its training band. Its "
            f"{worst['top1']:.0%} on that class therefore says little."
        )
        if more := flagged["band"].nunique() - 1:
            text += f" Classes collapse in this way in {more} more of the bands."
        yield Finding(text, "classes", "collapse")
