"""How long a measurement will still take, from the time that its conditions have taken."""

import time
from collections import Counter
from collections.abc import Callable, Sequence

from lightning_freq.distributed import ranks
from lightning_freq.evaluation.conditions import Condition
from lightning_freq.results.keys import ATTACKED, DISTANCE
from lightning_freq.store.status import LONG_SECONDS, StatusFile, duration

Timed = Callable[[Condition, int, float], None]
"""Hears that a condition has measured so many images in so many seconds."""
_Kind = tuple[str, int | None]
_SECONDS_BEFORE_SAYING = 10
_ATTACKS = (*ATTACKED, DISTANCE)


class TimeLeft:
    """Says once that a measurement is long, and keeps a run's status up to date.

    Attacks are far dearer than bands, and end after the first images. So each family of conditions
    has a rate of its own.
    """

    def __init__(
        self, conditions: Sequence[Condition], images: int, done: int, status: StatusFile | None
    ) -> None:
        self._images, self._done, self._status = images, done, status
        self._left: Counter[_Kind] = Counter()
        """This process's share of the work, as images times conditions."""
        for condition in conditions:
            count = min(images, condition.limit or images) - done
            if count > 0:
                self._left[_kind(condition)] += -(-count // ranks.world_size())
        self._counts: Counter[_Kind] = Counter()
        self._seconds: dict[_Kind, float] = {}
        self._began, self._before = time.perf_counter(), done
        self._overhead = 0.0
        """Seconds for each image that go into loading and saving."""
        self._has_said = False

    def timed(self, condition: Condition, count: int, seconds: float) -> None:
        kind = _kind(condition)
        self._left[kind] -= count
        self._counts[kind] += count
        self._seconds[kind] = self._seconds.get(kind, 0) + seconds
        self._report()

    def advance(self, images: int) -> None:
        self._done += images
        rest = time.perf_counter() - self._began - sum(self._seconds.values())
        self._overhead = rest / (self._done - self._before)
        self._report()

    def _report(self) -> None:
        open_kinds = +self._left
        if ranks.rank() or not open_kinds.keys() <= self._counts.keys():
            return
        costs = {k: left * self._seconds[k] / self._counts[k] for k, left in open_kinds.items()}
        seconds = sum(costs.values()) + self._overhead * (self._images - self._done)
        if self._status:
            self._status.progress(f"{self._done:,} of {self._images:,} images", seconds)
        is_settled = time.perf_counter() - self._began > _SECONDS_BEFORE_SAYING
        if seconds > LONG_SECONDS and is_settled and not self._has_said:
            self._has_said = True
            attacking = sum(cost for (family, _), cost in costs.items() if family in _ATTACKS)
            advice = "A lower eval.limit, the number of images, makes it shorter."
            if attacking > seconds / 2:
                advice = "Most of that is attacks: a lower attack.limit makes it shorter."
            ranks.say(f"This evaluation will take about {duration(seconds)} more. {advice}")


def _kind(condition: Condition) -> _Kind:
    return condition.columns()["family"], condition.limit
