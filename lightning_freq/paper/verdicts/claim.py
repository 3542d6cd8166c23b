"""A claim with its verdict, as a figure of a report."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from lightning_freq.errors import quoted
from lightning_freq.paper.verdicts.evidence import (
    CANNOT_TELL,
    CONTRADICTS,
    SUPPORTS,
    Evidence,
    Judgement,
    judge,
    overall,
)
from lightning_freq.paper.verdicts.thresholds import ERROR_RATE
from lightning_freq.report.page import Figure
from lightning_freq.report.tables import formatted, with_interval, without_empty_columns
from lightning_freq.results.statistics import Estimate

_RULE = (
    "A row supports the claim if its value is above the threshold, and contradicts it if below, "
    f"with p under {ERROR_RATE} after Holm's correction for the table's rows. Intervals are not "
    "corrected. They cover images, and seeds where there are several."
)
_WORDS = {SUPPORTS: "supports it", CONTRADICTS: "contradicts it", CANNOT_TELL: "cannot tell"}


@dataclass(frozen=True)
class Claim:
    name: str
    statement: str
    method: str
    is_general: bool = True
    """Whether it speaks of all its subjects at once, and so has one verdict."""

    def figures(self, evidence: Iterable[Evidence]) -> Iterator[Figure]:
        """One figure, or none without evidence."""
        if not (judgements := judge(list(evidence))):
            return
        title = self.statement
        if self.is_general:
            title += f": this data {_WORDS[overall(judgements)]}"
        numbers = pd.DataFrame(map(_row, judgements))
        yield Figure(
            f"claim-{self.name}",
            title,
            f"{self.method} {_RULE}",
            _for_reading(numbers),
            numbers=numbers,
            finding=" ".join([f"{title}.", *self._particulars(judgements)]),
        )

    def _particulars(self, judgements: Sequence[Judgement]) -> Iterator[str]:
        by_subject, by_verdict = defaultdict(list), defaultdict(list)
        for one in judgements:
            by_subject[one.evidence.subject].append(one)
        for subject, own in by_subject.items():
            by_verdict[overall(own)].append(subject)
        if len(by_verdict) > 1 or not self.is_general:
            for verdict in filter(by_verdict.get, _WORDS):
                yield f"For {quoted(by_verdict[verdict])}, the data {_WORDS[verdict]}."
        verdict = overall(judgements)
        deciding = [one for one in judgements if one.verdict == verdict]
        tested = [one for one in deciding if not one.evidence.obstacle]
        if tested and self.is_general:
            # An effect can be real and still too small, so the reader gets both numbers.
            weakest = min(tested, key=lambda one: one.evidence.effect.excess)
            row = weakest.evidence
            yield (
                f"{'Its weakest comparison' if judgements[1:] else 'Its comparison'} is "
                f'"{row.comparison}" for {row.subject}: {100 * row.effect.value:.1f} points, '
                f"where the claim takes {100 * row.threshold:.3g}. {weakest.reason}"
            ).strip()
        elif verdict == CANNOT_TELL:
            reasons = list(dict.fromkeys(one.reason for one in deciding))
            yield reasons[0] if len(reasons) == 1 else "Its table says why, and what would tell."


def _row(judgement: Judgement) -> dict[str, Any]:
    evidence, effect = judgement.evidence, judgement.evidence.effect
    value, low, high = effect.estimate(ERROR_RATE)
    estimate = Estimate(value, max(low, min(value, -1)), min(high, max(value, evidence.ceiling)))
    return {
        "run": evidence.subject,
        "comparison": evidence.comparison,
        "images": effect.images,
        "seeds": effect.seeds,
        **estimate.columns("value"),
        "threshold": evidence.threshold if effect.images else None,
        "p_holm": judgement.p_value,
        "verdict": judgement.verdict,
        "detail": evidence.detail,
        "reason": judgement.reason,
    }


def _for_reading(numbers: pd.DataFrame) -> pd.DataFrame:
    measured = numbers["images"] > 0
    p_values = formatted(numbers["p_holm"], "{:.3f}")
    table = numbers[["run", "comparison", "verdict"]].assign(
        **{
            "value % [95%]": with_interval(numbers, "value"),
            "threshold %": formatted(100 * numbers["threshold"].astype(float), "{:.3g}"),
            "p": ["<0.001" if text == "0.000" else text for text in p_values],
            "images": formatted(numbers["images"].where(measured), "{:.0f}"),
            "seeds": formatted(numbers["seeds"].where(measured), "{:.0f}"),
            "note": (numbers["detail"] + " " + numbers["reason"]).str.strip(),
        }
    )
    return without_empty_columns(table)
