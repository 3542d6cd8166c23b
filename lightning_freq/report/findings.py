"""What every report says first: the model's accuracy, the warnings, and what intervals cover.

Each section adds findings of its own. A finding rests on a paired test, and the tests behind one
sentence are corrected so that it appears by chance at most one time in twenty.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from lightning_freq.errors import quoted
from lightning_freq.report.page import Finding
from lightning_freq.results.aggregate import clean_key
from lightning_freq.results.run import Run
from lightning_freq.results.statistics import ALPHA, Paired, holm, paired
from lightning_freq.spectral import Band
from lightning_freq.store.records import RecordInfo

SYNTHETIC = (
    "The data is the synthetic demo: generated images whose class is planted at radius 22 and, "
    "if they are large enough, at 82. These numbers test the tool, and say nothing of photographs."
)
UNFINISHED = "The run is not finished, so its numbers will change."


def lead_over_guessing(run: Run) -> Paired | None:
    """The model on its training band, against always naming the commonest class."""
    correct = run.correct(clean_key(run.info.band))
    labels = run.labels.reindex(correct.index)
    return paired(labels == labels.mode()[0], correct) if len(labels) else None


def beats_guessing(lead: Paired) -> bool:
    return lead.p_value < ALPHA and lead.change.value > 0


def accuracy_finding(run: Run, lead: Paired) -> Finding:
    text = f"The model is right on {lead.second:.1%} of {lead.images:,} images"
    if run.info.band != "full":
        text += f" through its training band, {run.info.band}"
    if beats_guessing(lead):
        text += f". Always naming the commonest class gives {lead.first:.1%}."
        text += _training_bands_border(run)
    else:
        text += (
            ", which is not clearly better than always naming the commonest class "
            f"({lead.first:.1%}). Until it is, bands and attacks say little."
        )
    return Finding(text, "bands", "accuracy")


def _training_bands_border(run: Run) -> str:
    band = run.info.band
    if not is_high(band):
        return ""
    if pair := paired(run.correct(clean_key(band)), run.correct(clean_key(periodic(band)))):
        return f" Without the images' border ({periodic(band)}) it is right on {pair.second:.1%}."
    return f" {border_text(run, band)} Train on {periodic(band)} to leave it out."


def is_high(name: str) -> bool:
    """Whether a band removes the coarsest content, and yet keeps some of it through the border."""
    band = Band.parse(name)
    return band.mean_gain == 0 and not band.is_periodic


def periodic(band: str) -> str:
    """The name of a band's control, which does not filter the border."""
    return f"{band}_periodic"


def border_share(run: Run, band: str) -> float:
    return float(run.clean.set_index("band")["border_share"][band])


def border_text(run: Run, band: str) -> str:
    share = border_share(run, band)
    amount = "Some" if math.isnan(share) else f"{100 * share:.3g}%"
    return (
        f"{amount} of that band's energy comes from the jump between the images' opposite "
        "borders, which carries coarse content."
    )


def falls(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows whose accuracy is below their reference's, beyond chance."""
    rows = rows.dropna(subset="p_value")
    return rows[(holm(rows["p_value"]) < ALPHA) & (rows["change"] < 0)]


def fall_text(row: Any) -> str:
    return f"from {row['reference_top1']:.1%} to {row['reference_top1'] + row['change']:.1%}"


def run_warnings(runs: Sequence[Run]) -> list[str]:
    """Each warning once, after the names of the runs that it concerns."""
    members = [one for run in runs for one in run.seeds.values()]
    concerned = defaultdict(list)
    for run in members:
        for text in _own_warnings(run):
            concerned[text].append(run.folder.path.name if run.folder else run.name)
    texts = [SYNTHETIC] if any(run.info.synthetic for run in members) else []
    if len(members) == 1:
        return texts + list(concerned)
    return texts + [f"{quoted(names, 3)}: {text}" for text, names in concerned.items()]


def _own_warnings(run: Run) -> Iterator[str]:
    yield from run.info.warnings
    if is_unfinished(run):
        yield UNFINISHED
    yield from image_notes(run.info)


def image_notes(info: RecordInfo) -> Iterator[str]:
    """Which of the data's images the numbers leave out, and which of them flatter the model."""
    if info.skipped:
        yield f"Damaged images left out: {len(info.skipped):,}."
    if count := info.training_images_left_out:
        yield f"Images left out because the model was trained on them: {count:,}."
    if count := info.training_images_kept:
        yield f"The model was trained on {count:,} of these images, so its accuracy is optimistic."
    if count := info.chose_checkpoint:
        yield (
            f"These weights were chosen as best.ckpt by {count:,} of these images, so their "
            "accuracy is optimistic."
        )


def is_unfinished(run: Run) -> bool:
    return run.folder is not None and run.folder.manifest.exists() and not run.folder.finished


def what_intervals_cover(runs: Sequence[Run]) -> str:
    alone = list(dict.fromkeys(run.name for run in runs if len(run.seeds) == 1))
    counts = sorted({len(run.seeds) for run in runs} - {1})
    if not counts:
        return "95%, over the choice of images. With one seed, they do not cover training."
    text = f"95%, over images and seeds, around the mean of {' or '.join(map(str, counts))} seeds."
    if 2 in counts:
        text += " Two seeds say little about the next, so their own values follow in parentheses."
    if alone:
        text += f" With one seed, those of {quoted(alone)} cover only images."
    return text
