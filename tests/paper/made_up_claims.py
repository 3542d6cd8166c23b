"""For each claim, records drawn at random from a made-up model whose true effect is known.

`effect` is the value that the claim's table estimates. With `placebo`, the side that the claim
favours sees nothing, and so names one class whatever it is shown.
"""

import numpy as np
import pandas as pd
import pyarrow as pa

from lightning_freq.paper.verdicts import decisions, defences, fragility, information
from lightning_freq.results.result import Result
from lightning_freq.results.seeds import pooled
from lightning_freq.store.records import RecordInfo, Records, concatenated
from tests.results.made_up import rows

IMAGES = 400
LABELS = np.arange(IMAGES) % 10
BLANK = {"right": LABELS == 0, "prediction": 0}
RINGS = ["ring1of2", "ring2of2", "ring1of2_random0"]


def run(*parts, name="model", **info):
    tables = (pa.Table.from_pandas(p.dropna(axis=1), preserve_index=False) for p in parts)
    info = RecordInfo(**{"size": (224, 224), "bounded": ["strict", "thorough"]} | info)
    return Result(Records(concatenated(map(_as_stored, tables)), info), name=name)


def _as_stored(table):
    schema = concatenated([]).schema
    kinds = [schema.field(f.name) if f.name in schema.names else f for f in table.schema]
    return table.cast(pa.schema(kinds))


def draw(rng, share):
    return rng.random(IMAGES) < share


def seeds(make, name, count=3):
    return pooled({seed: make() for seed in range(count)}, name)


def clean(rng, share, band="full", placebo=False):
    return rows(band=band, **BLANK) if placebo else rows(draw(rng, share), band)


def attacked(before, rng, share, method="strict", attack_band="full", **more):
    """Nothing moves a model that sees nothing."""
    is_blind = before["prediction"].nunique() == 1
    survives = (before["rank"] == 1) & (draw(rng, share) | is_blind)
    return rows(survives, before["band"][0], method, attack_band, **more)


def information_claim(rng, effect, placebo=False, baseline=0.9, rings=RINGS[:2], count=3):
    def trained(band, share):
        def one():
            return run(clean(rng, share + rng.normal(0, 0.01), band, placebo), band=band)

        return seeds(one, band, count)

    share = 0.1 + effect * (baseline - 0.1)
    runs = [trained("full", baseline), *(trained(band, share) for band in rings)]
    return information.every_band_is_informative(runs)


def basis_claim(rng, effect, placebo=False, random=None):
    parts = [clean(rng, 0.9), clean(rng, 0.3 + effect, "lp30", placebo)]
    high = 0.0 if placebo else 0.3
    parts += [clean(rng, high, "hp30"), clean(rng, random or 0.3, "lp30_random0", placebo)]
    return decisions.low_frequencies_are_the_basis([], [run(*parts)])


def conflicts_claim(rng, effect, **options):
    halves, hybrids = halves_and_hybrids(rng, effect, **options)
    return decisions.high_frequencies_win_conflicts([], [halves], [hybrids])


def halves_and_hybrids(rng, effect, placebo=False, low_knows=0.7):
    """Each half knows the class or guesses. Only where both know it is there a contest."""
    other = (np.arange(IMAGES) + 1) % IMAGES
    knows = [draw(rng, 0 if placebo else low_knows), draw(rng, 0.9)]
    guesses = [0 if placebo else rng.integers(10, size=IMAGES), rng.integers(10, size=IMAGES)]
    low, high = (np.where(k, LABELS, guess) for k, guess in zip(knows, guesses, strict=True))
    high_decides = np.where(knows[0] & knows[1][other], draw(rng, (1 + effect) / 2), ~knows[0])
    answer = np.where(high_decides, high[other], low)
    halves = run(
        clean(rng, 1),
        rows(low == LABELS, "lp15", prediction=low),
        rows(high == LABELS, "hp15", prediction=high),
    )
    mixed = rows(answer == LABELS, "full", "hybrid", "hp15", family="hybrid", prediction=answer)
    mixed = mixed.assign(other_label=LABELS[other], other_image=mixed["image"].to_numpy()[other])
    return halves, run(clean(rng, 1), mixed)


def low_features_claim(rng, effect, placebo=False, unfiltered=0.3, energy_effect=None):
    def under(norm, effect):
        full, low = clean(rng, 0.9), clean(rng, 0.7, "lp30", placebo)
        parts = [
            attacked(before, rng, share * scale, placement="adaptive", norm=norm, eps=eps)
            for before, share in ((full, unfiltered), (low, unfiltered + effect))
            for eps, scale in ((0.001, 1), (0.01, 0))
        ]
        return [run(full, low, *parts)]

    energy = under("l2", effect if energy_effect is None else energy_effect)
    return fragility.low_frequencies_are_more_robust([], under("linf", effect), energy)


def rings_claim(rng, effect, placebo=False, rings=RINGS):
    """The placebo is a mask at random, which harms as much as the lowest ring."""
    full = clean(rng, 0.9)
    shares = [0.3, 0.3 + effect, 0.3 if placebo else 0.3 + effect]
    parts = [attacked(full, rng, s, "fpgd_l", band) for s, band in zip(shares, rings, strict=True)]
    filtered = run(full, clean(rng, 0.7, "lp30"))
    return fragility.the_lowest_ring_harms_most([], [run(full, *parts)], [filtered])


def retrained_claim(rng, effect, placebo=False, retrained_top1=0.8):
    def trained(band, top1, survival, placebo=False):
        def one():
            before = clean(rng, top1, band, placebo)
            share = survival + rng.normal(0, 0.01)
            return run(before, attacked(before, rng, share, attack_band="lp30"), band=band)

        return seeds(one, band)

    runs = [trained("full", 0.9, 0.3 + effect, placebo), trained("lp30", retrained_top1, 0.3)]
    return fragility.retrained_models_are_less_robust([], runs)


def variant(rng, name, robust, placebo=False, count=3, method="thorough"):
    def one():
        before = clean(rng, 0.8, placebo=placebo)
        share = (robust + rng.normal(0, 0.005)) / 0.8
        return run(before, attacked(before, rng, share, method, placement="adaptive"))

    return seeds(one, name, count)


def defence_claim(rng, effect, placebo=False, **more):
    baseline = 0 if placebo else 0.3
    runs = [variant(rng, "standard", baseline), variant(rng, "new", 0.3 + effect, placebo, **more)]
    return defences.training_gains_robustness([], runs)


def halves_claim(rng, effect, placebo=False):
    rival = 0 if placebo else 0.3
    runs = [variant(rng, f"adversarial-{half}", rival) for half in ("inner", "random")]
    outer = variant(rng, "adversarial-outer", 0.3 + effect, placebo)
    return defences.high_frequencies_give_the_gain([], [*runs, outer])


def numbers(figures) -> pd.DataFrame:
    (figure,) = figures
    return figure.numbers
