"""Which kinds of training make a model robust, as the thorough attack finds it."""

from collections.abc import Iterator, Sequence

from lightning_freq.paper.verdicts.claim import Claim
from lightning_freq.paper.verdicts.evidence import Evidence, not_measured
from lightning_freq.paper.verdicts.outcomes import mean, named, names, right, skill
from lightning_freq.paper.verdicts.thresholds import MIN_GAIN
from lightning_freq.report.page import Figure
from lightning_freq.results.keys import budget_name
from lightning_freq.results.result import Result

_INNER, _OUTER, _RANDOM = "adversarial-inner", "adversarial-outer", "adversarial-random"
_UNEQUAL = {"adversarial-low", "adversarial-high"}

_ATTACK = (
    "The value is the difference in top-1 under the thorough attack on all frequencies, made "
    "through the model's filter if it has one."
)
_GAINS = Claim(
    "defences",
    f"Whether each kind of training gains {100 * MIN_GAIN:g} points of robust accuracy or more",
    f"Each kind of training beside the first. {_ATTACK} A model that only guesses cannot be "
    "fooled out of its guess, so it gets no verdict.",
    is_general=False,
)
_HALVES = Claim(
    "halves",
    "Adversarial training gains most from the high frequencies",
    "Training against the strict attack in the outer half of the bins, beside the inner half and "
    f"a random half. The halves meet at a radius of 0.4 times the image's side. {_ATTACK}",
)


def training_gains_robustness(
    attacked: Sequence[Result], thorough: Sequence[Result]
) -> Iterator[Figure]:
    baseline, *others = names(attacked, thorough) or [""]
    return _GAINS.figures(_gain(thorough, name, baseline) for name in others)


def high_frequencies_give_the_gain(
    attacked: Sequence[Result], thorough: Sequence[Result]
) -> Iterator[Figure]:
    # Wherever two bands of unequal size invite this conclusion, the report says what it takes.
    if not {_INNER, _OUTER, _RANDOM, *_UNEQUAL} & set(names(attacked, thorough)):
        return iter(())
    return _HALVES.figures(_gain(thorough, _OUTER, rival) for rival in (_INNER, _RANDOM))


def _gain(runs: Sequence[Result], name: str, rival: str) -> Evidence:
    comparison = f"{name} − {rival}"
    pair = [run for one in (name, rival) if (run := named(runs, one))]
    keys = [
        key
        for run in pair
        if (key := run.key(run.info.band, "thorough", attack_band="full", placement="adaptive"))
    ]
    if len(keys) < 2:
        return not_measured(name, comparison, "`thorough` runs of both variants")
    ours, theirs = map(right, pair, keys)
    flaws = (skill(run, run.info.band).flaw(run.name) for run in pair)
    return Evidence(
        name,
        comparison,
        ours - theirs,
        MIN_GAIN,
        f"{mean(ours):.1%} against {mean(theirs):.1%} at {budget_name(keys[0].eps, keys[0].norm)}.",
        flaw=next(filter(None, flaws), ""),
        is_about_training=True,
    )
