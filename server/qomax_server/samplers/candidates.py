"""Random points among which the acquisition function selects."""

import numpy as np

from qomax_server.samplers.encoding import Array, Mask

MIN_STEP = 0.03
MAX_STEP = 1.0
"""Step sizes are log-uniform between these, in widths of the modelled region."""

MAX_STEP_NORM = 2.0
FULL_STEP_AXIS_COUNT = 16
"""In a space with more axes than this, steps shrink, and their Euclidean norm has a limit.

Otherwise the candidates with the most variance, which move far along many axes, displace those
that can improve on their parent.
"""

PARENT_PROBABILITY = 0.3
"""The rank of a mutation's parent is geometric with this parameter."""

BOUND_MARGIN = 0.25
"""Global candidates extend this far past each bound before clipping: optima often lie on one."""


def sample_global_points(is_categorical: Mask, count: int, generator: np.random.Generator) -> Array:
    """Return `count` points from the whole space, with extra probability on the bounds."""
    margins = BOUND_MARGIN * ~is_categorical
    points: Array = generator.random((count, len(margins))) * (1 + 2 * margins) - margins
    return points


def mutate_points(
    ranked_points: Array,
    widths: Array,
    is_categorical: Mask,
    count: int,
    generator: np.random.Generator,
) -> Array:
    """Return `count` mutations of `ranked_points`, mostly of the first few.

    Each mutation changes a random fraction of the axes, from one to all, so that it can improve
    one parameter of many. Small steps redraw fewer categorical axes.
    """
    axis_count = len(widths)
    ranks = (generator.geometric(PARENT_PROBABILITY, count) - 1) % len(ranked_points)
    parents = ranked_points[ranks]
    steps = MIN_STEP * (MAX_STEP / MIN_STEP) ** generator.random((count, 1))
    rates = float(axis_count) ** -generator.random((count, 1))
    draws = generator.random(parents.shape)
    is_mutated = draws < np.where(is_categorical, steps * rates, rates)
    is_mutated[np.arange(count), generator.integers(axis_count, size=count)] = True
    is_mutated |= parents < 0  # An inactive categorical axis needs a value if it becomes active.
    if axis_count > FULL_STEP_AXIS_COUNT:
        mutated_counts = is_mutated.sum(axis=1, keepdims=True)
        steps *= np.minimum(MAX_STEP_NORM / np.sqrt(mutated_counts), 1)
        steps *= np.sqrt(FULL_STEP_AXIS_COUNT / axis_count)
    mutations = parents + steps * widths * generator.standard_normal(parents.shape)
    mutations[:, is_categorical] = generator.random((count, is_categorical.sum()))
    return np.where(is_mutated, mutations, parents)
