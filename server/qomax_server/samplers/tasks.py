"""The input and the output of one sampler call. Neither shares mutable state with the study."""

from collections.abc import Container, Sequence
from typing import Literal, Self

from msgspec import Struct

from qomax_server.samplers.arm_sampler import ArmSampler
from qomax_server.samplers.observations import Observations
from qomax_server.samplers.schedule import get_proposal_count
from qomax_server.samplers.space import Params, SearchSpace

type SamplerName = Literal["gaussian-process", "random"]

DEFAULT_SAMPLER: SamplerName = "gaussian-process"


class SamplingTask(Struct, frozen=True, kw_only=True):
    sampler_name: SamplerName
    space: SearchSpace
    observations: Observations
    pending: list[Params]
    tried: Container[int]
    model_state: list[float]
    count: int
    seed: int
    log_costs: Observations
    cost_limit: float | None
    """The study's total cost, in the unit of the trials' costs. With None, costs are ignored."""
    prior_configurations: Sequence[str]
    """The arm's best configurations in the study's prior, as JSON text, best first."""

    @classmethod
    def create(
        cls,
        sampler_name: SamplerName,
        sampler: ArmSampler,
        trial_count: int,
        seed: int,
        cost_limit: float | None = None,
        prior_configurations: Sequence[str] = (),
    ) -> Self:
        """Request proposals for `trial_count` trials, and more for the arm's next trials."""
        state = sampler.state
        return cls(
            sampler_name=sampler_name,
            space=sampler.space,
            observations=state.observations.copy(),
            pending=state.pending.copy(),
            tried=state.has_result_by_fingerprint.copy(),
            model_state=state.model_state,
            count=trial_count + get_proposal_count(state.observations.total_count) - 1,
            seed=seed,
            log_costs=state.log_costs.copy(),
            cost_limit=cost_limit,
            prior_configurations=prior_configurations,
        )


class SamplingResult(Struct, frozen=True):
    proposals: list[Params]
    repeat_flags: list[bool]
    """By proposal, whether it was already tried, which means that the space is exhausted."""
    model_state: list[float]
