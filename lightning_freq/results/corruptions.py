"""Accuracy under common corruptions, and the frequencies at which each one changes an image."""

import numpy as np
import pandas as pd

from lightning_freq.results.aggregate import TOP1
from lightning_freq.results.keys import keys_of
from lightning_freq.results.run import Run
from lightning_freq.results.statistics import Estimate, mean_score
from lightning_freq.spectral import Band
from lightning_freq.spectral.energy import ring_of_bins

CORRUPTION = "corruption"
SEVERITIES = range(1, 6)
ALEXNET_ERRORS = {
    "gaussian_noise": 0.886428,
    "shot_noise": 0.894468,
    "impulse_noise": 0.922640,
    "defocus_blur": 0.819880,
    "glass_blur": 0.826268,
    "motion_blur": 0.785948,
    "zoom_blur": 0.798360,
    "snow": 0.866816,
    "frost": 0.826572,
    "fog": 0.819324,
    "brightness": 0.564592,
    "contrast": 0.853204,
    "elastic_transform": 0.646056,
    "pixelate": 0.717840,
    "jpeg_compression": 0.606500,
}
"""The benchmark's 15 corruptions, with AlexNet's error on ImageNet-C as a mean over severities.

The figures are those of Hendrycks and Dietterich (2019).
"""
NAMES = (*ALEXNET_ERRORS, "speckle_noise", "gaussian_blur", "spatter", "saturate")
"""With the four that the benchmark keeps apart for validation."""

_ORIGIN = ["corruption_set", "corruption_digest", "is_imagenet_c"]
_CHANGE = ["reference_top1", "change", "change_low", "change_high", "p_value"]


def in_usual_order(names: "pd.Series | list[str]") -> list[str]:
    """The benchmark's names in its order, and then any others."""
    present = set(names)
    return [name for name in NAMES if name in present] + sorted(present - set(NAMES))


def corruptions_of(run: Run) -> list[str]:
    return in_usual_order(run.of_family(CORRUPTION)["attack"])


def averaged(run: Run) -> list[str]:
    """The corruptions that a mean is over: the benchmark's 15 if it has them all, or else all."""
    names = corruptions_of(run)
    return list(ALEXNET_ERRORS) if set(names) >= set(ALEXNET_ERRORS) else names


def by_corruption(run: Run) -> pd.DataFrame:
    """A row for each corruption and severity, with the change from the clean images."""
    rows = run.of_family(CORRUPTION).rename(columns={"attack": CORRUPTION})
    rows = rows.assign(severity=rows["variant"].astype(int))
    columns = [*TOP1, *_CHANGE, *rows.filter(regex=r"^seeds$|^top1_seed\d+$")]
    table = rows.set_index([CORRUPTION, "severity"])[columns].sort_index()
    table = table.loc[corruptions_of(run)].reset_index()
    return table.assign(set=table[CORRUPTION].map(origins(run)["corruption_set"]))


def origins(run: Run) -> pd.DataFrame:
    """Where each corruption's images came from, indexed by its name."""
    if not corruptions_of(run):
        return pd.DataFrame(columns=_ORIGIN)
    rows = run.select(["attack", *_ORIGIN], family=CORRUPTION, variant="1")
    return rows.groupby("attack")[_ORIGIN].first()


def image_accuracy(run: Run, *corruptions: str) -> pd.DataFrame:
    """Images × seeds: the share of an image's corrupted copies that the model gets right.

    That is over all severities of these corruptions, or of those that are `averaged`.
    """
    rows = run.of_family(CORRUPTION)
    keys = keys_of(rows[rows["attack"].isin(corruptions or averaged(run))])
    if not keys:
        return pd.DataFrame()
    return sum(map(run.correct, keys)) / len(keys)


def mean_error(run: Run, *corruptions: str) -> Estimate:
    """The error over these corruptions' severities. An image's copies count as one image."""
    return _mean(1 - image_accuracy(run, *corruptions))


def mce(run: Run) -> Estimate | None:
    """The mean of each corruption's error over AlexNet's, where AlexNet's figures apply."""
    if averaged(run) != list(ALEXNET_ERRORS) or not origins(run)["is_imagenet_c"].all():
        return None
    weights = {name: 1 / error / len(ALEXNET_ERRORS) for name, error in ALEXNET_ERRORS.items()}
    worst = sum(weights.values())
    scores = sum(weight * (1 - image_accuracy(run, name)) for name, weight in weights.items())
    return Estimate(*(worst * end for end in _mean(scores / worst)))


def _mean(scores: pd.DataFrame) -> Estimate:
    """Of scores in [0, 1]. Spread over [−1, 1], their interval leans to neither end."""
    found = mean_score(2 * scores - 1)
    assert found is not None
    return Estimate(*((end + 1) / 2 for end in found.change))


def spectra(run: Run) -> pd.DataFrame:
    """Corruptions × radii: the mean |FFT(corrupted − clean)| in each ring, over all severities."""
    rows = run.select(["attack", "corruption_spectrum"], family=CORRUPTION).dropna()
    groups = rows.groupby("attack")["corruption_spectrum"]
    means = {name: np.stack(group.tolist()).mean(0) for name, group in groups}
    return pd.DataFrame(means).T.reindex(corruptions_of(run))


def mean_frequencies(run: Run) -> pd.Series:
    """Each corruption's mean radius, with each bin weighted by its squared amplitude."""
    rings, radii = (values.numpy().ravel() for values in ring_of_bins(*run.info.size))
    energy = spectra(run) ** 2
    return energy @ np.bincount(rings, radii) / (energy @ np.bincount(rings))


def sensitivity(run: Run) -> pd.Series:
    """The amplitude of the model's input gradient at each radius, up to a factor.

    The gradient is recorded after the model's filter, and a corruption comes before it.
    """
    last = run.gradients[run.gradients["epoch"] == run.gradients["epoch"].max()]
    shares = last.set_index("radius")["share"]
    rings = ring_of_bins(*run.info.size)[0].numpy().ravel()
    gains = Band.parse(run.info.band).mask(*run.info.size).double().numpy().ravel()
    return (shares * (np.bincount(rings, gains**2) / np.bincount(rings) ** 2)[: len(shares)]) ** 0.5
