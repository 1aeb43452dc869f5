"""A study's events and trials, downsampled to the resolution of a chart."""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import batched, starmap
from typing import NamedTuple

from qomax_server.monitor.page.trial_reading import TRIALS_PER_QUERY, iterate_scan_ranges
from qomax_server.policies import FAILED_SCORE
from qomax_server.store import Store, events, overview
from qomax_server.store.studies import StoredStudy
from qomax_server.study.events import Event
from qomax_server.study.limits import MAX_TRIALS_PER_STUDY
from qomax_server.study.trial import parse_trial_number
from qomax_server.time_slicing import TimeSlicer

_EVENTS_PER_PAGE = 500
_DOWNSAMPLING_THRESHOLD = 60
_MAX_LEADER_BUCKETS = 256
_BEST_BUCKETS_PER_DOUBLING = 3
_MAX_PERIODS = 32
_SAMPLES_PER_PERIOD = 128


class BestResult(NamedTuple):
    """A result that may be better than all those of earlier trials."""

    number: int
    arm: int
    reward: float

    @property
    def trial_count(self) -> int:
        """The position on the chart. Imported results precede the first trial."""
        return 1 if self.number >= MAX_TRIALS_PER_STUDY else self.number + 1


class EventHistory:
    """A study's best results and leaders. It reads each event once, and keeps a few hundred."""

    def __init__(self) -> None:
        self.best_results: list[BestResult] = []
        self.leader_events: list[Event] = []
        self._read_count = 0
        self._has_rescanned = False

    async def read_new_events(self, store: Store, stored: StoredStudy) -> None:
        time_slicer = TimeSlicer()
        bucket_width = _compute_bucket_width(stored.summary.next_number, _MAX_LEADER_BUCKETS)
        has_voided_results = _has_voided_results(stored)
        while (unread_count := stored.summary.event_count - self._read_count) > 0:
            limit = min(_EVENTS_PER_PAGE, unread_count)
            async with store.open_reader() as db:
                page = await events.list_events(db, stored.id, self._read_count, limit)
            results = [
                BestResult(parse_trial_number(event.trial_id), event.arm, event.reward)
                for event in page
                if event.kind == "best" and event.arm is not None and event.reward is not None
            ]
            # After a void, the events hide the results that the voided one exceeded.
            if self._has_rescanned or not has_voided_results:
                self._add_best_results(results, stored)
            self.leader_events = _downsample(
                self.leader_events + [event for event in page if event.kind == "leader"],
                lambda trial_count: trial_count // bucket_width,
            )
            self._read_count += limit
            await time_slicer.yield_if_due()

    async def rescan_after_void(
        self, store: Store, stored: StoredStudy, top_results: Sequence[BestResult]
    ) -> None:
        """Rebuild the best results from the trials, once, if a result was voided.

        From the first of the study's `top_results` on, each new best is one of them.
        """
        if self._has_rescanned or not _has_voided_results(stored):
            return
        sign = stored.settings.sign
        stop = min((result.trial_count for result in top_results), default=0)
        ranges = [*starmap(range, stored.summary.import_ranges), range(stop)]
        async for numbers in iterate_scan_ranges(ranges):
            min_score = sign * self.best_results[-1].reward if self.best_results else FAILED_SCORE
            async with store.open_reader() as db:
                rows = await overview.list_better_results(db, stored.id, numbers, sign, min_score)
            self._add_best_results(map(BestResult._make, rows), stored)
        self._add_best_results(top_results, stored)
        self._has_rescanned = True

    def _add_best_results(self, results: Iterable[BestResult], stored: StoredStudy) -> None:
        sign = stored.settings.sign
        records: list[BestResult] = []
        for result in sorted(
            [*self.best_results, *results],
            key=lambda result: (result.trial_count, -sign * result.reward),
        ):
            if not records or sign * result.reward > sign * records[-1].reward:
                records.append(result)
        self.best_results = _downsample(
            records,
            lambda trial_count: int(_BEST_BUCKETS_PER_DOUBLING * math.log2(trial_count + 1)),
        )


def _has_voided_results(stored: StoredStudy) -> bool:
    return any(totals.voided_completed for totals in stored.summary.arms)


class Period(NamedTuple):
    """A range of consecutive trials, and the number of sampled trials of each arm."""

    trial_numbers: range
    count_by_arm: Counter[int]


async def sample_periods(store: Store, stored: StoredStudy) -> list[Period]:
    """Divide the trials into periods and sample each period. Imported trials are excluded."""
    trial_count = stored.summary.next_number
    # A period with fewer than a few pulls per arm would show only noise.
    min_width = min(4 * len(stored.settings.arms), trial_count // 8)
    width = max(_compute_bucket_width(trial_count, _MAX_PERIODS), min_width)
    periods = [
        Period(range(start, min(start + width, trial_count)), Counter())
        for start in range(0, trial_count, width)
    ]
    time_slicer = TimeSlicer()
    numbers = (number for period in periods for number in _sample_numbers(period.trial_numbers))
    for sample in batched(numbers, TRIALS_PER_QUERY, strict=False):
        async with store.open_reader() as db:
            arm_by_number = await overview.fetch_trial_arms(db, stored.id, sample)
        for number, arm in arm_by_number.items():
            periods[number // width].count_by_arm[arm] += 1
        await time_slicer.yield_if_due()
    return periods


def _sample_numbers(trial_numbers: range) -> list[int]:
    """Return a random sample, with a fixed seed so that the chart is stable between renders.

    A constant stride could alias with a policy that cycles through the arms.
    """
    sample_size = min(len(trial_numbers), _SAMPLES_PER_PERIOD)
    return random.Random(trial_numbers.start).sample(trial_numbers, sample_size)


def _compute_bucket_width(trial_count: int, max_bucket_count: int) -> int:
    """Return a power of two, so that buckets merge instead of shifting as a study grows."""
    return 1 << (trial_count // max_bucket_count).bit_length()


def _downsample[T: (Event, BestResult)](
    items: list[T], get_bucket: Callable[[int], int]
) -> list[T]:
    """Keep the last item of each bucket. `get_bucket` maps a trial count to a bucket index."""
    if len(items) <= _DOWNSAMPLING_THRESHOLD:
        return items
    return list({get_bucket(item.trial_count): item for item in items}.values())
