"""The proposals that precede an arm's model: a prior's, the centre, and cheap random ones."""

import json
from collections.abc import Iterator, Sequence

import numpy as np

from qomax_server.samplers.cost_model import CostModel
from qomax_server.samplers.encoding import Encoder
from qomax_server.samplers.observations import Observation, Observations
from qomax_server.samplers.space import Params, SearchSpace

MAX_INITIAL_COUNT = 16
"""After this many results of an arm, its prior has no effect."""

CHEAP_INTEGER_POSITION = 0.15
"""The position of each integer parameter in the first trial, if costs matter."""

CHEAP_CANDIDATE_COUNT = 64
CHEAP_PENALTY_WEIGHT = 12
"""The probability of a cheap random proposal is proportional to exp(-this * cost penalty)."""


def generate_initial_configurations(
    space: SearchSpace,
    observations: Observations,
    pending: Sequence[Params],
    prior_configurations: Sequence[str],
    generator: np.random.Generator,
    *,
    has_costs: bool,
) -> Iterator[Params]:
    """Yield the prior's first configuration, the centre, and the prior's other configurations.

    The centre is the control: the others follow only while the prior has the arm's best result.
    """
    if not space.dimension or observations.total_count >= MAX_INITIAL_COUNT:
        return
    projections = (space.project(json.loads(text)) for text in prior_configurations)
    portfolio = [params for params in projections if params is not None]
    started = [*(entry.params for entry in observations.retained), *pending]
    has_control = any(params not in portfolio for params in started)
    if portfolio and not started:
        started.append(portfolio[0])
        yield portfolio[0]
    if not has_control and (portfolio or not observations.total_count):
        centre = _create_central_configuration(space, generator, has_costs=has_costs)
        yield space.sample(int(generator.integers(2**63))) if centre in portfolio else centre
    if _is_portfolio_leading(portfolio, observations.retained):
        for params in portfolio:
            if params not in started:
                started.append(params)
                yield params


def generate_cheap_configurations(
    encoder: Encoder, cost_model: CostModel, generator: np.random.Generator
) -> Iterator[Params]:
    """Yield random configurations, the cheaper ones first with high probability."""
    shape = CHEAP_CANDIDATE_COUNT, len(encoder.is_categorical)
    points, is_active = encoder.round_points(generator.random(shape))
    penalties = CHEAP_PENALTY_WEIGHT * cost_model.predict_penalties(points)
    for index in np.argsort(penalties - generator.gumbel(size=len(points))):
        yield encoder.decode(points[index], is_active[index])


def _is_portfolio_leading(portfolio: Sequence[Params], results: Sequence[Observation]) -> bool:
    """Return False if `portfolio` has a result, and another configuration has one as good."""
    scores = [entry.score for entry in results if entry.params in portfolio]
    other_scores = [entry.score for entry in results if entry.params not in portfolio]
    return not scores or not other_scores or max(scores) > max(other_scores)


def _create_central_configuration(
    space: SearchSpace, generator: np.random.Generator, *, has_costs: bool
) -> Params:
    """Return the middle of each range, with random choices. Ranges tend to surround a default."""
    encoder = Encoder(space)
    centre = np.where(encoder.is_integer & has_costs, CHEAP_INTEGER_POSITION, 0.5)
    point = np.where(encoder.is_categorical, generator.random((1, len(space.axes))), centre)
    points, is_active = encoder.round_points(point)
    return encoder.decode(points[0], is_active[0])
