"""What the server remembers for sampling one arm's parameters. This module does not load NumPy."""

import json
import math
from collections.abc import Sequence
from functools import cached_property

from msgspec import Struct, field

from qomax_server.policies import FAILED_SCORE
from qomax_server.samplers.observations import Observations
from qomax_server.samplers.space import Params, SearchSpace

MAX_PENDING_COUNT = 64
MAX_PROVISIONAL_FAILURE_COUNT = 128
MAX_FINGERPRINT_COUNT = 2**16
"""Above this many discrete configurations, the oldest are forgotten and can be proposed again."""


class SamplerState(Struct, forbid_unknown_fields=True):
    """Bounded in size, and stored in snapshots. Each configuration fits the current space."""

    observations: Observations = field(default_factory=Observations)
    best_score: float = FAILED_SCORE
    pending: list[Params] = field(default_factory=list)
    """The configurations of the latest open trials."""
    has_result_by_fingerprint: dict[int, bool] = field(default_factory=dict)
    """The configurations that were assigned, oldest first, if they can recur by chance."""
    distinct_result_count: int = 0
    provisional_failures: dict[int, int] = field(default_factory=dict)
    """By trial number, the observation numbers of the latest failures."""
    proposals: list[Params] = field(default_factory=list)
    """Configurations for the next trials, left over from the last model fit."""
    model_state: list[float] = field(default_factory=list)
    log_costs: Observations = field(default_factory=Observations)
    """Each score is the logarithm of a trial's cost. Empty unless the policy uses costs."""


class ArmSampler:
    """Tracks the trials of one arm. Each `params_json` is a trial's stored parameters."""

    def __init__(self, space: SearchSpace, max_params_bytes: int) -> None:
        self.space = space
        self.max_params_bytes = max_params_bytes

    @cached_property
    def state(self) -> SamplerState:
        """It is created on first use, because loading a snapshot replaces that of every arm."""
        return SamplerState()

    @property
    def unevaluated_count(self) -> float:
        """The number of configurations with no result. It is inf if they are not all tracked."""
        if self.space.size > MAX_FINGERPRINT_COUNT:
            return float("inf")
        return self.space.size - self.state.distinct_result_count

    @property
    def value_count(self) -> int:
        """The approximate number of values in `state`."""
        state = self.state
        observed_count = len(state.observations.retained) + len(state.log_costs.retained)
        return observed_count * len(self.space.axes) + len(state.has_result_by_fingerprint)

    def is_tried(self, params: Params) -> bool:
        return self.space.get_fingerprint(params) in self.state.has_result_by_fingerprint

    def start_trial(self, params_json: str) -> None:
        if (params := self._parse_configuration(params_json)) is None:
            return
        state = self.state
        state.pending.append(params)
        del state.pending[:-MAX_PENDING_COUNT]
        _remove_if_present(state.proposals, params)
        self._save_fingerprint(params, has_result=False)

    def observe_trial(self, params_json: str, score: float) -> None:
        if (params := self._parse_configuration(params_json)) is None:
            return
        state = self.state
        _remove_if_present(state.pending, params)
        self._save_fingerprint(params, has_result=True)
        state.observations.add(params, score)
        if score > state.best_score:
            state.best_score = score
            state.proposals = []

    def observe_cost(self, params_json: str, cost: float) -> None:
        """Record the cost of a trial. A `cost` of 0 is unknown."""
        if cost > 0 and (params := self._parse_configuration(params_json)) is not None:
            self.state.log_costs.add(params, math.log(cost))

    def cancel_trial(self, params_json: str) -> None:
        """Make the configuration of a trial with no result available again."""
        if (params := self._parse_configuration(params_json)) is None:
            return
        state = self.state
        _remove_if_present(state.pending, params)
        fingerprint = self.space.get_fingerprint(params)
        if fingerprint is not None and state.has_result_by_fingerprint.get(fingerprint) is False:
            del state.has_result_by_fingerprint[fingerprint]
            state.model_state = []  # It includes an enumeration cursor, which may be past `params`.

    def observe_provisional_failure(self, params_json: str, trial_number: int) -> None:
        """Observe a failure that `discard_failure` can undo."""
        state = self.state
        observation_number = state.observations.total_count
        self.observe_trial(params_json, FAILED_SCORE)
        if state.observations.total_count > observation_number:
            state.provisional_failures[trial_number] = observation_number
            if len(state.provisional_failures) > MAX_PROVISIONAL_FAILURE_COUNT:
                del state.provisional_failures[next(iter(state.provisional_failures))]

    def discard_failure(self, trial_number: int) -> None:
        """Forget a provisional failure, and make its configuration untried."""
        state = self.state
        observation_number = state.provisional_failures.pop(trial_number, None)
        for entry in state.observations.retained:
            if entry.number == observation_number:
                self._remove_failure(entry.params)
                return

    def retract_failure(self, params_json: str, trial_number: int) -> None:
        """Forget a failure of any age, and make its configuration untried."""
        self.state.provisional_failures.pop(trial_number, None)
        if (params := self._parse_configuration(params_json)) is not None:
            self._remove_failure(params)

    def find_best_configuration(self) -> Params | None:
        if (best_score := self.state.best_score) == FAILED_SCORE:
            return None
        observations = self.state.observations.retained
        return next((entry.params for entry in observations if entry.score == best_score), None)

    def set_proposals(self, proposals: Sequence[Params], model_state: list[float]) -> None:
        self.state.proposals = list(proposals)
        self.state.model_state = model_state

    def _remove_failure(self, params: Params) -> None:
        """Remove the latest failure of `params`, which stays tried if it has another result."""
        state = self.state
        entries = [entry for entry in state.observations.retained if entry.params == params]
        if failures := [entry for entry in entries if entry.score == FAILED_SCORE]:
            state.observations.retained.remove(failures[-1])
            entries.remove(failures[-1])
        if not entries and (key := self.space.get_fingerprint(params)) is not None:
            state.distinct_result_count -= state.has_result_by_fingerprint.pop(key, False)
        self.set_proposals([], [])

    def _parse_configuration(self, params_json: str) -> Params | None:
        """Return None unless the parameters fit the current space."""
        params = json.loads(params_json) if params_json else None
        return self.space.project(params) if isinstance(params, dict) else None

    def _save_fingerprint(self, params: Params, has_result: bool) -> None:
        fingerprint = self.space.get_fingerprint(params)
        fingerprints = self.state.has_result_by_fingerprint
        if fingerprint is None or fingerprints.get(fingerprint):
            return
        fingerprints[fingerprint] = has_result
        self.state.distinct_result_count += has_result
        if len(fingerprints) > MAX_FINGERPRINT_COUNT:
            # Evict in bulk: deleting a dict's first key repeatedly takes quadratic time.
            retained = list(fingerprints.items())[MAX_FINGERPRINT_COUNT // 4 :]
            self.state.has_result_by_fingerprint = dict(retained)


def _remove_if_present(configurations: list[Params], params: Params) -> None:
    if params in configurations:
        configurations.remove(params)
