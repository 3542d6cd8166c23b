"""Conditions: what the network is shown, and which ones a run's settings ask for."""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any

from lightning_freq.attacks import ROLES, Attack, attack_band
from lightning_freq.errors import InputError
from lightning_freq.evaluation.config import THROUGH, AttackConfig, EvalConfig
from lightning_freq.evaluation.corruptions import corruptions_for
from lightning_freq.evaluation.perturbations import Perturbation, parse
from lightning_freq.evaluation.perturbations.attack import Attacked, Distance
from lightning_freq.evaluation.perturbations.layers import LayerChange, LayerSpectra
from lightning_freq.evaluation.perturbations.noise import grid
from lightning_freq.spectral import FULL, Band, parse_bands
from lightning_freq.store.records import CONDITION

MAX_CONDITIONS = 10_000
TRAINING_ATTACK_LIMIT = 500
PAPER_SIDE = 224
_DEFAULT_NAMES = ("full", "lp10", "lp30", "lp65", "hp10", "hp30", "hp65", "bp0:120:15")
# Near the paper's size its own radii still cover the spectrum, and can be compared with its own.
_NEAR_PAPER = range(128, 321)
_RADII = re.compile(r"^(lp|hp|bp|bs)[\d.:-]+")

Size = tuple[int, int]


def default_bands(size: Size, highest_radius: float = math.inf) -> list[Band]:
    """`full`, three low-passes, three high-passes and about eight rings, for this H×W.

    Images that were enlarged hold nothing beyond `highest_radius`, so bands there are left out.
    """
    bands = suited_bands(_DEFAULT_NAMES, size)
    return [band for band in bands if not band.lies_beyond(highest_radius, *size)]


def suited_bands(names: Iterable[str], size: Size) -> list[Band]:
    """A list of names and ranges that was written for 224×224, for images of this H×W.

    Far from 224 its radii are scaled and rounded. A band that then holds nothing, or everything
    without being `full`, is left out. This is for our own lists, and never for a user's.
    """
    bands: list[Band] = []
    for name in names:
        # A mistyped name is refused here, since below only rounding may spoil one.
        parse_bands(name)
        with suppress(InputError):
            bands += parse_bands(_RADII.sub(lambda radii: _scaled(radii[0], min(size)), name))
    return [
        band
        for band in dict.fromkeys(bands)
        if band == FULL or (band.bins(*size) and (~band).bins(*size))
    ]


def _scaled(text: str, side: int) -> str:
    def scaled(number: re.Match[str]) -> str:
        radius = float(number[0])
        # A radius of 1 would part only the mean from the rest.
        return str(radius and max(2, round(radius * side / PAPER_SIDE)))

    return text if side in _NEAR_PAPER else re.sub(r"[\d.]+", scaled, text)


@dataclass(frozen=True)
class Condition:
    band: Band
    perturbation: Perturbation | None = None
    placement: str = "filter_first"
    limit: int | None = None
    """It applies to this many images from the start of the evaluation's order."""
    gradient_limit: int = 0
    """So many of those also get the spectrum of their input gradient."""

    def columns(self) -> dict[str, Any]:
        """How records name this condition."""
        blank = dict.fromkeys(CONDITION, "") | {"eps": 0.0, "steps": 0}
        named = blank | {"band": str(self.band), "placement": self.placement}
        if self.perturbation is None:
            return named | {"attack": "none", "family": "clean"}
        return named | {"family": self.perturbation.family} | self.perturbation.columns()


def training_conditions(
    band: Band,
    size: Size,
    settings: EvalConfig,
    attack: AttackConfig,
    seed: int,
    highest_radius: float = math.inf,
) -> list[Condition]:
    """After each epoch: every band on a subset, and attacks on the training band's input."""
    if settings.bands is None:
        bands = default_bands(size, highest_radius)
    else:
        bands = _named(settings.bands, size)
    limit = attack.limit or TRAINING_ATTACK_LIMIT
    sweep_limit = min(settings.limit or settings.sweep_limit, settings.sweep_limit)
    clean = [Condition(other, limit=sweep_limit) for other in bands]
    attacked = _attacked(attack, attack.method or ["fpgd"], [band], band, size, limit, seed)
    further = _further(settings, [band], band, size, sweep_limit)
    return _plan(band, size, highest_radius, settings, clean, attacked + further)


def evaluation_conditions(
    band: Band,
    size: Size,
    settings: EvalConfig,
    attack: AttackConfig,
    seed: int,
    highest_radius: float = math.inf,
) -> list[Condition]:
    """In `eval`: every input band, crossed with every attack band and every other perturbation."""
    bands = _named(settings.bands or [str(band)], size)
    clean = [Condition(other) for other in bands]
    attacked = _attacked(attack, attack.method or [], bands, band, size, attack.limit, seed)
    further = _further(settings, bands, band, size, settings.limit)
    return _plan(band, size, highest_radius, settings, clean, attacked + further)


def attacks_in(conditions: Sequence[Condition]) -> list[Attack]:
    found = (condition.perturbation for condition in conditions)
    return list(dict.fromkeys(one.attack for one in found if isinstance(one, Attacked)))


def _plan(
    band: Band,
    size: Size,
    highest_radius: float,
    settings: EvalConfig,
    clean: list[Condition],
    perturbed: list[Condition],
) -> list[Condition]:
    band.check(*size)
    conditions = [Condition(band, gradient_limit=settings.gradient_limit)]
    conditions += [condition for condition in clean if condition.band != band]
    for condition in conditions:
        if condition.band.lies_beyond(highest_radius, *size):
            raise InputError(
                f'band "{condition.band}" would hold only what enlarging adds: the largest image '
                f"has no detail beyond radius {highest_radius:.1f}. Choose a lower band, or larger "
                "images."
            )
    conditions += perturbed + _layers(band, size, highest_radius, settings)
    for condition in conditions:
        if isinstance(condition.perturbation, Distance) and condition.placement == "filter_last":
            raise InputError(
                "attack.method=min_norm cannot go with attack.placement=filter_last, since a "
                "change that is made without the filter need not fool the model. Use adaptive."
            )
    if settings.heatmap_stride:
        _check_count(size[0] * size[1] // (2 * settings.heatmap_stride**2))
        waves = grid(size, settings.heatmap_stride, settings.heatmap_norm)
        conditions += [Condition(band, wave, limit=settings.heatmap_limit) for wave in waves]
    _check_count(len(conditions))
    return _told_apart(conditions)


def _layers(band: Band, size: Size, highest_radius: float, settings: EvalConfig) -> list[Condition]:
    """The features on the model's own input, and without each named band or default ring."""
    if not settings.layers:
        return []
    removed = [one for one in _named(settings.bands or (), size) if one not in (band, FULL)]
    removed = removed or [one for one in default_bands(size, highest_radius) if one.kind == "bp"]
    names = tuple(settings.layers)
    looks = [LayerSpectra(names), *(LayerChange(names, one) for one in removed)]
    return [Condition(band, look, limit=settings.layers_limit) for look in looks]


def _told_apart(conditions: list[Condition]) -> list[Condition]:
    """Without repeats. Records under one name would be counted as one condition's."""
    named: dict[tuple[Any, ...], Condition] = {}
    for condition in conditions:
        columns = condition.columns()
        first = named.setdefault(tuple(columns[name] for name in CONDITION), condition)
        keys = [one.perturbation.key if one.perturbation else "none" for one in (first, condition)]
        if keys[0] != keys[1]:
            raise InputError(
                f'the perturbations "{keys[0]}" and "{keys[1]}" would have one name in the '
                "records. Measure them in two runs, or give them different `columns()`."
            )
    return list(named.values())


def _further(
    settings: EvalConfig, inputs: list[Band], training_band: Band, size: Size, limit: int | None
) -> list[Condition]:
    perturbations = [parse(text) for text in settings.perturbations or ()]
    _check_count(len(perturbations) * len(inputs))
    corruptions = corruptions_for(settings.corruptions)
    for perturbation in (*perturbations, *corruptions):
        perturbation.check(*size)
    crossed = [Condition(band, one, limit=limit) for band, one in product(inputs, perturbations)]
    # A corruption happens to the picture, and so before the model's filter.
    return crossed + [Condition(training_band, one, "filter_last", limit) for one in corruptions]


def _attacked(
    config: AttackConfig,
    methods: list[str],
    inputs: list[Band],
    training_band: Band,
    size: Size,
    limit: int | None,
    seed: int,
) -> list[Condition]:
    methods = [method for method in methods if method != "none"]
    if not methods:
        return []
    names = [str(name).lower() for name in config.bands]
    targets: list[Band] = []
    for name in names:
        if name in ROLES:
            target = attack_band(name, training_band)
            # Nothing lies outside `full`.
            if target.bins(*size):
                targets.append(target)
        elif name != THROUGH:
            targets += _named([name], size)
    attacks = config.attacks(methods, list(dict.fromkeys(targets)), seed)
    _check_count(len(attacks) * len(config.placement) * len(inputs))
    # In this order, the conditions that share one run of an attack are neighbours.
    planned = list(product(attacks, config.placement, inputs))
    if THROUGH in names:
        planned += product(config.attacks(methods, [FULL], seed), ["adaptive"], [training_band])
    return [
        Condition(band, perturbation, placement, limit=limit)
        for attack, placement, band in planned
        for perturbation in config.measured_of(attack)
    ]


def _named(names: Sequence[str], size: Size) -> list[Band]:
    bands = list(dict.fromkeys(band for name in names for band in parse_bands(name)))
    _check_count(len(bands))
    for band in bands:
        band.check(*size)
    return bands


def _check_count(conditions: int) -> None:
    if conditions > MAX_CONDITIONS:
        raise InputError(
            f"the settings ask for {conditions:,} conditions or more, and the limit is "
            f"{MAX_CONDITIONS:,}. Use fewer bands or budgets, or a wider eval.heatmap_stride."
        )
