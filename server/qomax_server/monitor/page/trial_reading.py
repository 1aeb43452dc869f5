"""Read a study's trials in steps that are short, however large the study and its metadata are."""

import random
from bisect import bisect_right
from collections.abc import AsyncIterator, Iterable, Sequence
from itertools import accumulate, batched

from qomax_server.store import Store, overview, trials
from qomax_server.store.studies import StoredStudy
from qomax_server.study.trial import Trial
from qomax_server.time_slicing import TimeSlicer

TRIALS_PER_QUERY = 64
"""Each sampled trial is on another database page, which SQLite reads on the event loop."""

_TRIALS_PER_SCAN = 4000
_MAX_READ_LENGTH = 2**24


async def iterate_trials(
    store: Store, stored: StoredStudy, numbers: Iterable[int], *, max_text_length: int
) -> AsyncIterator[tuple[Trial, bool]]:
    """Yield each existing trial in order, and whether it has its reason and metadata.

    Those are read for about the first `max_text_length` characters. If the parameters alone exceed
    `_MAX_READ_LENGTH` characters, the iteration ends early.
    """
    time_slicer = TimeSlicer()
    read_length = 0
    page_size = min(TRIALS_PER_QUERY, stored.summary.get_page_size())
    for page in batched(numbers, page_size, strict=False):
        has_text = read_length < max_text_length
        async with store.open_reader() as db:
            trial_by_number = await trials.fetch_trials(db, stored.id, page, include_text=has_text)
            if max_text_length and not has_text:
                rows = await overview.fetch_finish_times_and_costs(db, stored.id, page)
                for number, finished, cost in rows:
                    if trial := trial_by_number.get(number):
                        trial.finished = finished
                        trial.cost = cost
        for trial in filter(None, map(trial_by_number.get, page)):
            read_length += trial.text_length
            # A withdrawn trial's number is reused, possibly by an arm that was added since.
            if trial.arm < len(stored.settings.arms):
                yield trial, has_text
            await time_slicer.yield_if_due()
        if read_length > _MAX_READ_LENGTH:
            return


async def find_trial(store: Store, stored: StoredStudy, number: int) -> Trial | None:
    """Return a whole trial, unless it is missing or belongs to an unpublished import."""
    if any(number in numbers for numbers in stored.summary.list_number_ranges()):
        async for trial, _ in iterate_trials(store, stored, [number], max_text_length=1):
            return trial
    return None


async def iterate_scan_ranges(ranges: Iterable[range]) -> AsyncIterator[range]:
    """Split `ranges`, in their own direction, into ascending ranges that one query can scan."""
    time_slicer = TimeSlicer()
    for numbers in ranges:
        for offset in range(0, len(numbers), _TRIALS_PER_SCAN):
            yield numbers[offset : offset + _TRIALS_PER_SCAN][:: numbers.step]
            await time_slicer.yield_if_due()


def list_descending_ranges(stored: StoredStudy) -> list[range]:
    """Return the numbers of all trials, latest first. Imported trials are the oldest."""
    return [numbers[::-1] for numbers in reversed(stored.summary.list_number_ranges())]


def sample_trial_numbers(ranges: Sequence[range], count: int) -> list[int]:
    """Return `count` of the numbers in `ranges`, or all of them, in a fixed random order."""
    starts = [0, *accumulate(map(len, ranges))]
    numbers = []
    for position in random.Random(0).sample(range(starts[-1]), min(count, starts[-1])):
        index = bisect_right(starts, position) - 1
        numbers.append(ranges[index][position - starts[index]])
    return numbers
