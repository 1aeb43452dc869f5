"""Find a study's best trials, without a scan of its history."""

import heapq
from itertools import islice
from typing import override

from qomax_server.errors import InvalidArgument
from qomax_server.policies.scores import TOP_SCORE_COUNT
from qomax_server.study.journal import PolicyState
from qomax_server.study.transaction import Command, StudyTransaction

DEFAULT_BEST_TRIAL_COUNT = 10


def list_best_numbers(state: PolicyState, count: int, arm: int | None = None) -> list[int]:
    """Return the numbers of up to `count` trials of `arm` or of all arms, best first."""
    top_scores = state.top_scores if arm is None else [state.top_scores[arm]]
    merged_scores = heapq.merge(*map(reversed, top_scores), reverse=True)
    return [-negated_number for _, negated_number in islice(merged_scores, count)]


class ListBestNumbers(Command[list[int]], frozen=True):
    count: int
    arm: str | None

    def __post_init__(self) -> None:
        if not 1 <= self.count <= TOP_SCORE_COUNT:
            raise InvalidArgument(
                f"count: must be from 1 to {TOP_SCORE_COUNT}, not {self.count}; "
                "sort the history or an export for more"
            )

    @override
    def apply(self, transaction: StudyTransaction) -> list[int]:
        study = transaction.study
        arm = None if self.arm is None else study.settings.get_arm_indices("arm", [self.arm])[0]
        return list_best_numbers(study.policy_state, self.count, arm)
