"""The arms that a study's page lists and charts, and their colors."""

import heapq

from qomax_server.policies import FAILED_SCORE
from qomax_server.store.studies import StoredStudy

OTHER_COLOR_CLASS = "arm-other"

_MAX_LISTED_ARMS = 500
_MAX_CHARTED_ARMS = 8
_HUE_COUNT = 12
_SHADE_COUNT = 3


class ArmLegend:
    """Selects the leader, the arm with the best result, and then the arms with the most pulls.

    Both lists are in arm order, so that a refresh does not reorder them.
    """

    def __init__(self, stored: StoredStudy) -> None:
        arm_totals = stored.summary.arms
        leader = stored.policy_stats.leader
        scores = [FAILED_SCORE if arm.best_score is None else arm.best_score for arm in arm_totals]
        best_arm = scores.index(max(scores)) if stored.summary.best_trial_id else None
        self._arms = stored.settings.arms
        self.pull_counts = [arm.completed + arm.failed + arm.open for arm in arm_totals]
        ranked_arms = heapq.nlargest(
            _MAX_LISTED_ARMS,
            range(len(arm_totals)),
            key=lambda arm: (arm == leader, arm == best_arm, self.pull_counts[arm], scores[arm]),
        )
        self.listed_arms = sorted(ranked_arms)
        self.charted_arms = sorted(ranked_arms[:_MAX_CHARTED_ARMS])
        self.has_other_arms = len(ranked_arms) > _MAX_CHARTED_ARMS

    def get_chart_class(self, arm: int) -> str:
        """Return the CSS classes of a charted arm. They mark it if an earlier one has its color."""
        color_class = get_color_class(arm)
        earlier_classes = [get_color_class(other) for other in self.charted_arms if other < arm]
        return f"{color_class} dashed" if color_class in earlier_classes else color_class

    def get_name(self, arm: int | None) -> str:
        """Return the name of `arm`, or "" if it was added after the summary was read."""
        return self._arms[arm].name if arm is not None and arm < len(self._arms) else ""


def get_color_class(arm: int | None) -> str:
    """Return the CSS classes that color `arm`. They depend only on its index, so never change."""
    if arm is None:
        return OTHER_COLOR_CLASS
    shade, hue = divmod(arm, _HUE_COUNT)
    return f"arm-{hue} shade-{shade % _SHADE_COUNT}"
