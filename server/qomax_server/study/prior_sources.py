"""Reduce earlier studies to a `Prior`: ranks, parameters and costs, but no rewards."""

import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from statistics import fmean
from typing import NamedTuple

from qomax_server.errors import InvalidArgument
from qomax_server.policies.scores import FAILED_SCORE, compute_ranks
from qomax_server.samplers.space import Params
from qomax_server.study.arm import Arm, encode_json
from qomax_server.study.limits import quote
from qomax_server.study.priors import ArmPrior, Prior
from qomax_server.study.settings import Settings
from qomax_server.study.state import StudyState
from qomax_server.study.summary import ArmTotals

MAX_CONFIGURATIONS_PER_ARM = 8
MAX_CONFIGURATION_BYTES = 2**18
"""For all arms together. The settings, which hold the prior, are decoded by every status query."""


class _Candidate(NamedTuple):
    log_rank: float
    """That of the arm in the source. It orders the candidates."""
    params: Params


class PriorBuilder:
    """Takes one source at a time, in memory that does not grow with their number."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._index_by_name = settings.arm_index_by_name
        self._names: list[str] = []
        self._shared_arms: set[int] = set()
        self._inverse_ranks = _Means()
        self._log_costs = _Means()
        self._candidates_by_arm: defaultdict[int, list[_Candidate]] = defaultdict(list)

    def add_source(self, name: str, source: StudyState) -> None:
        """Add the study `name`, or raise `InvalidArgument` if it shares no arm."""
        source_index_by_arm = {
            self._index_by_name[arm.name]: index
            for index, arm in enumerate(source.settings.arms)
            if arm.name in self._index_by_name
        }
        if not source_index_by_arm:
            raise InvalidArgument(
                f"prior: study {quote(name)} shares no arm with this study. Arms match by name, "
                f"and its first is {quote(source.settings.arms[0].name)}"
            )
        self._names.append(name)
        self._shared_arms.update(source_index_by_arm)
        best_scores = {}
        log_costs = {}
        for arm, index in source_index_by_arm.items():
            totals = source.summary.arms[index]
            if top_scores := source.policy_state.top_scores[index]:
                best_scores[arm] = top_scores[-1][0]
                if cost := self._compute_mean_cost(totals):
                    log_costs[arm] = math.log(cost)
            elif totals.failed:
                best_scores[arm] = FAILED_SCORE
        ranks = compute_ranks(best_scores)
        log_ranks = _centre_values({arm: math.log(rank) for arm, rank in ranks.items()})
        self._inverse_ranks.add_values({arm: math.exp(-value) for arm, value in log_ranks.items()})
        self._log_costs.add_values(_centre_values(log_costs))
        for arm, rank in ranks.items():
            if params := _find_best_params(source, source_index_by_arm[arm]):
                self._add_candidate(arm, _Candidate(math.log(rank), params))

    def build_prior(self) -> Prior:
        configurations_by_arm = self._select_configurations()
        return Prior(
            tuple(self._names),
            {
                arm: ArmPrior(
                    log_rank=-math.log(self._inverse_ranks.get_mean(arm) or 1),
                    log_cost=self._log_costs.get_mean(arm),
                    configurations=tuple(configurations_by_arm[arm]),
                )
                for arm in sorted(self._shared_arms)
            },
        )

    def _compute_mean_cost(self, totals: ArmTotals) -> float:
        if self._settings.uses_reported_cost:
            return totals.cost / (totals.cost_count or 1)
        return totals.seconds / (totals.completed + totals.failed or 1)

    def _add_candidate(self, arm: int, candidate: _Candidate) -> None:
        definition = self._settings.arms[arm]
        if params := _fit_to_space(definition, candidate.params, seed=len(self._names)):
            candidates = self._candidates_by_arm[arm]
            if all(other.params != params for other in candidates):
                candidates.append(candidate._replace(params=params))
                candidates.sort(key=lambda other: other.log_rank)
                del candidates[MAX_CONFIGURATIONS_PER_ARM:]

    def _select_configurations(self) -> defaultdict[int, list[str]]:
        """Take every arm's first candidate, then every second, up to the size limit."""
        entries = sorted(
            (position, candidate.log_rank, arm)
            for arm, candidates in self._candidates_by_arm.items()
            for position, candidate in enumerate(candidates)
        )
        configurations_by_arm = defaultdict(list)
        remaining_bytes = MAX_CONFIGURATION_BYTES
        for position, _, arm in entries:
            text = encode_json(self._candidates_by_arm[arm][position].params)
            remaining_bytes -= len(text)
            if remaining_bytes < 0:
                break
            configurations_by_arm[arm].append(text)
        return configurations_by_arm


class _Means:
    """By arm, the mean over the sources that have a value for it."""

    def __init__(self) -> None:
        self._totals: dict[int, tuple[float, int]] = {}

    def add_values(self, value_by_arm: Mapping[int, float]) -> None:
        for arm, value in value_by_arm.items():
            total, count = self._totals.get(arm, (0.0, 0))
            self._totals[arm] = total + value, count + 1

    def get_mean(self, arm: int) -> float | None:
        total, count = self._totals.get(arm, (0.0, 0))
        return total / count if count else None


def _find_best_params(source: StudyState, arm: int) -> Params | None:
    """Return the arm's constants and best sampled values, or None if it has no such result."""
    sampler = source.policy_state.samplers.get(arm)
    sampled = sampler.find_best_configuration() if sampler else {}
    if sampled is not None and source.policy_state.top_scores[arm]:
        with suppress(InvalidArgument):  # The constants are not a JSON object.
            return source.settings.arms[arm].get_constants() | sampled
    return None


def _centre_values(value_by_arm: Mapping[int, float]) -> dict[int, float]:
    """Subtract the mean, which differs between sources. A single value carries no information."""
    if len(value_by_arm) < 2:
        return {}
    mean = fmean(value_by_arm.values())
    return {arm: value - mean for arm, value in value_by_arm.items()}


def _fit_to_space(arm: Arm, params: Params, seed: int) -> Params | None:
    """Sample the values that the arm's space does not allow. Return None if it allows none."""
    space = arm.get_search_space()
    if (projected := space.project(params)) is not None:
        return projected
    kept: Params = {}
    for axis in space.axes:
        if axis.name in params:
            with suppress(InvalidArgument):
                kept = space.validate_partial(kept | {axis.name: params[axis.name]})
    return space.sample(seed, kept) if kept else None
