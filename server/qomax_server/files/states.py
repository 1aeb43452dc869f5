"""The words with which qomax and other tools describe the state of a trial."""

from typing import Literal

type RowState = Literal["completed", "failed", "unfinished", "discarded"]
"""Only completed and failed rows are results."""

_WORDS_BY_STATE: frozendict[RowState, str] = frozendict(
    {
        "completed": "completed complete finished done ok success successful succeeded "
        "solved optimal feasible sat unsat",
        "failed": "failed fail failure error errored pruned killed crashed crash aborted "
        "cancelled canceled preempted timeout memout oom diverged infeasible",
        "unfinished": "running waiting scheduled pending queued preempting",
        "discarded": "open released expired voided",
    }
)

STATE_BY_WORD: frozendict[str, RowState] = frozendict(
    {word: state for state, words in _WORDS_BY_STATE.items() for word in words.split()}
)
