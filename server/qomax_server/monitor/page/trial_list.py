"""Select the trials that a page lists, and encode them for `trials.js`."""

import json
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import NamedTuple

from qomax_server.formatting import choose_precision, format_number
from qomax_server.monitor.page import fields
from qomax_server.monitor.page.fields import Fields
from qomax_server.monitor.page.history import BestResult
from qomax_server.monitor.page.legend import get_color_class
from qomax_server.monitor.page.trial_reading import iterate_trials, list_descending_ranges
from qomax_server.store import Store
from qomax_server.store.studies import StoredStudy
from qomax_server.study.limits import MAX_TRIALS_PER_STUDY
from qomax_server.study.trial import Trial
from qomax_server.time_slicing import TimeSlicer

MAX_LISTED_TRIALS = 1000
_BEST_TABLE_ROW_COUNT = 10
_MAX_READ_TEXT_LENGTH = 2**22
_MAX_REPORT_TEXT_LENGTH = 2**22


class TrialPreview(NamedTuple):
    number: int
    arm: int
    reward: float | None
    params: Fields
    metadata: Fields


class TrialList(NamedTuple):
    rows_json: str
    """A JSON array that is safe inside a `<script>` element."""
    row_count: int
    is_selection: bool
    """Whether the study has more trials than these."""
    best_previews: list[TrialPreview]
    top_results: list[BestResult]
    """The study's best results, best first."""
    precision: int
    """The number of digits that tells the best rewards apart."""


async def load_trial_list(
    store: Store,
    stored: StoredStudy,
    best_numbers: Sequence[int],
    linked_numbers: Iterable[int],
    *,
    is_report: bool,
) -> TrialList:
    """List the best trials, `linked_numbers` and then the latest trials, up to the limit.

    A report has whole trials, in that order, up to a size limit. The page has only previews.
    """
    latest_numbers = islice(chain.from_iterable(list_descending_ranges(stored)), MAX_LISTED_TRIALS)
    numbers = list(dict.fromkeys([*best_numbers, *linked_numbers, *latest_numbers]))
    loaded_trials = [
        item
        async for item in iterate_trials(
            store, stored, numbers[:MAX_LISTED_TRIALS], max_text_length=_MAX_READ_TEXT_LENGTH
        )
    ]
    best_trials = [
        trial
        for trial, _ in loaded_trials[: len(best_numbers)]
        if trial.state == "completed" and trial.number in best_numbers
    ]
    top_results = [
        BestResult(trial.number, trial.arm, trial.reward or 0.0) for trial in best_trials
    ]
    precision = choose_precision(trial.reward for trial in best_trials)
    remaining_length = _MAX_REPORT_TEXT_LENGTH if is_report else 0
    rows = []
    time_slicer = TimeSlicer()
    for trial, has_text in loaded_trials:
        constants_length = (
            0 if trial.params else len(stored.settings.arms[trial.arm].default_params)
        )
        is_whole = trial.text_length + constants_length < remaining_length
        rows.append(encode_trial(trial, stored, precision, has_text=has_text, is_whole=is_whole))
        remaining_length -= len(rows[-1]) if is_whole else 0
        await time_slicer.yield_if_due()
    best_previews = []
    for trial in best_trials[:_BEST_TABLE_ROW_COUNT]:
        best_previews.append(build_preview(trial, stored))
        await time_slicer.yield_if_due()
    return TrialList(
        rows_json=f"[{','.join(rows)}]",
        row_count=len(rows),
        is_selection=len(rows) < sum(map(len, stored.summary.list_number_ranges())),
        best_previews=best_previews,
        top_results=top_results,
        precision=precision,
    )


def build_preview(trial: Trial, stored: StoredStudy) -> TrialPreview:
    params, metadata = map(fields.truncate_fields, _list_fields(trial, stored))
    return TrialPreview(trial.number, trial.arm, trial.reward, params, metadata)


def encode_trial(
    trial: Trial, stored: StoredStudy, precision: int, *, has_text: bool, is_whole: bool
) -> str:
    """Return a JSON object. Unless `is_whole`, long text is truncated."""
    content = whole_content = (*_list_fields(trial, stored), trial.reason)
    if not is_whole:
        params, metadata, reason = whole_content
        content = (
            fields.truncate_fields(params),
            fields.truncate_fields(metadata),
            fields.truncate_text(reason),
        )
    row = {
        "number": trial.number,
        "id": trial.id,
        "isImported": trial.number >= MAX_TRIALS_PER_STUDY,
        "arm": stored.settings.arms[trial.arm].name,
        "colorClass": get_color_class(trial.arm),
        "state": trial.state,
        "reward": trial.reward,
        "rewardText": format_number(trial.reward, precision),
        "seconds": None if trial.finished is None else trial.seconds,
        "cost": trial.cost,
        "seed": trial.seed,
        "worker": trial.worker,
        "started": trial.started,
        "sourceId": trial.source_id,
        "params": content[0],
        "metadata": content[1],
        "reason": content[2],
        "isTruncated": not has_text or content != whole_content,
    }
    return json.dumps(row, separators=(",", ":")).replace("<", "\\u003c")


def _list_fields(trial: Trial, stored: StoredStudy) -> tuple[Fields, Fields]:
    return fields.list_trial_fields(trial, stored.settings.arms[trial.arm])
