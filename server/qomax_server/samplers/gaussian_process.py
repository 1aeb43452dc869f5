"""The model-based sampler: Bayesian optimization with a Gaussian process."""

from collections.abc import Container, Sequence

import numpy as np

from qomax_server.samplers.acquisition import CandidatePool
from qomax_server.samplers.cost_model import fit_cost_model
from qomax_server.samplers.encoding import Encoder, compute_point_key
from qomax_server.samplers.initial_design import (
    generate_cheap_configurations,
    generate_initial_configurations,
)
from qomax_server.samplers.observations import Observations
from qomax_server.samplers.proposals import Proposals
from qomax_server.samplers.space import Params, SearchSpace
from qomax_server.samplers.surrogate import MODEL_COUNT, Surrogate, fit_surrogate

INITIAL_COUNT = 4
"""The number of successful trials that a model needs. Until then, proposals are random."""

MAX_CHEAP_COUNT = 8
"""After this many results, random proposals ignore costs: cheap ones may fail or score alike."""

MAX_PENDING_COUNT = 32
"""The model accounts for this many of the latest pending trials."""

MAX_SEQUENTIAL_COUNT = 32
"""Each of a call's first proposals updates the posterior for the next, up to this many."""

BULK_COUNT_PER_POOL = 128
"""Further proposals are the best candidates of independent pools, this many from each."""

UNIFORM_REPEAT_PROBABILITY = 0.1
"""This fraction of repeats is uniform, so that every configuration can recur."""


def propose(
    space: SearchSpace,
    observations: Observations,
    pending: Sequence[Params],
    tried: Container[int],
    model_state: list[float],
    count: int,
    seed: int,
    *,
    log_costs: Observations | None = None,
    cost_limit: float | None = None,
    prior_configurations: Sequence[str] = (),
) -> tuple[list[Params], list[float]]:
    """Propose `count` configurations, best first. The result depends only on the arguments.

    A configuration repeats only if the space has no untried one left.

    Args:
        space: The arm's search space.
        observations: Its results. Each is a configuration of `space`.
        pending: The configurations of `space` that are in flight, oldest first.
        tried: The fingerprints of all configurations issued so far, including `pending`.
        model_state: From the previous call. Empty at first and after a change of `space`.
        count: The number of proposals.
        seed: Must differ between calls.
        log_costs: The logarithms of the trials' costs.
        cost_limit: The study's total cost, in the same unit. With None, costs are ignored.
        prior_configurations: The best configurations of related studies, as JSON text.

    Returns:
        The proposals, and the `model_state` for the next call.
    """
    generator = np.random.default_rng(seed % 2**64)
    deviations = np.zeros((MODEL_COUNT, len(space.axes) + 2))
    cursor = 0
    if len(model_state) == 1 + deviations.size:
        cursor = int(model_state[0])
        deviations.flat = model_state[1:]
    proposals = Proposals(space, tried, count)
    scores = np.array([entry.score for entry in observations.retained])
    finite_scores = scores[np.isfinite(scores)]
    has_costs = cost_limit is not None
    proposals.fill_from(
        generate_initial_configurations(
            space, observations, pending, prior_configurations, generator, has_costs=has_costs
        )
    )
    if proposals.missing_count and cursor < space.size and space.dimension:
        encoder = Encoder(space)
        cost_model = None
        if cost_limit and log_costs and log_costs.retained:
            cost_model = fit_cost_model(encoder, log_costs, cost_limit)
        if len(finite_scores) >= INITIAL_COUNT and finite_scores.min() < finite_scores.max():
            points = encoder.encode([entry.params for entry in observations.retained])
            pending_points = encoder.encode(pending[-MAX_PENDING_COUNT:])
            surrogate = fit_surrogate(
                points, scores, pending_points, encoder.is_categorical, deviations, generator
            )._replace(cost_model=cost_model)
            seen_keys = set(map(compute_point_key, [*points, *pending_points]))
            _add_model_proposals(proposals, surrogate, encoder, seen_keys, generator)
        elif cost_model and observations.total_count < MAX_CHEAP_COUNT:
            proposals.fill_from(generate_cheap_configurations(encoder, cost_model, generator))
    if cursor < space.size:
        cursor = proposals.fill_uniformly(seed, cursor)
    _add_repeats(proposals, space, observations, generator)
    return proposals.configurations, [float(cursor), *deviations.ravel().round(3).tolist()]


def _add_model_proposals(
    proposals: Proposals,
    surrogate: Surrogate,
    encoder: Encoder,
    seen_keys: set[bytes],
    generator: np.random.Generator,
) -> None:
    """Add candidates until none is missing or a pool has too few untried ones."""
    pool = CandidatePool(surrogate, encoder, generator)
    for _ in range(MAX_SEQUENTIAL_COUNT):
        for index, params in pool.iterate_ranked(seen_keys):
            if proposals.add_if_untried(params):
                if not proposals.missing_count:
                    return
                pool.assume_mean(index)
                break
        else:
            return
    while proposals.missing_count:
        target_count = max(proposals.missing_count - BULK_COUNT_PER_POOL, 0)
        for _, params in CandidatePool(surrogate, encoder, generator).iterate_ranked(seen_keys):
            proposals.add_if_untried(params)
            if proposals.missing_count == target_count:
                break
        else:
            return


def _add_repeats(
    proposals: Proposals,
    space: SearchSpace,
    observations: Observations,
    generator: np.random.Generator,
) -> None:
    """Repeat configurations of an exhausted space, in case the objective is noisy.

    The rank of the repeated observation is log-uniform, so the best repeats most often.
    """
    if not proposals.missing_count:
        return
    successes = [entry for entry in observations.retained if entry.score > -np.inf]
    successes.sort(key=lambda entry: -entry.score)
    for draw in generator.random(proposals.missing_count).tolist():
        if successes and generator.random() >= UNIFORM_REPEAT_PROBABILITY:
            rank = min(int((len(successes) + 1) ** draw), len(successes)) - 1
            proposals.add(dict(successes[rank].params))
        else:
            proposals.add(space.sample(int(generator.integers(2**63))))
