"""The models of one arm's scores and failures, over the whole space or near the best point."""

from typing import NamedTuple

import numpy as np

from qomax_server.samplers.cost_model import CostModel
from qomax_server.samplers.encoding import Array, Mask
from qomax_server.samplers.kernel import SQUARED_CHOICE_DISTANCE
from qomax_server.samplers.regression import LENGTH_SCALE_SPREAD, Model, fit_model
from qomax_server.samplers.targets import compute_targets

MODEL_COUNT = 3
GLOBAL_MODEL, LOCAL_MODEL, SUCCESS_MODEL = range(MODEL_COUNT)

LOCAL_PROBABILITY = 0.5
LOCAL_BASE_COUNT = 12
LOCAL_COUNT_PER_AXIS = 3
MAX_LOCAL_COUNT = 64
"""A local model has the base count of points plus the count per axis, up to the maximum."""

MIN_RELATIVE_WIDTH = 0.1
"""Of the mean width, so that an axis on which all neighbours agree can still move."""

MIN_WIDTH = 1e-12

FAILURE_WINDOW = 32
"""The recent failure rate covers this many results. Missing ones count as successes."""


class Surrogate(NamedTuple):
    score_model: Model
    """Its points are the modelled successes, then the failures, then the pending trials."""
    success_model: Model | None
    """Predicts 1 for success and -1 for failure. It is None if no trial has failed."""
    ranked_points: Array
    """The modelled successes, best first."""
    failure_count: int
    recent_failure_rate: float
    incumbent: float
    """The largest posterior mean at an observed or pending point."""
    widths: Array
    """By axis, the extent of the modelled region, which is 1 for the whole space."""
    is_local: bool
    cost_model: CostModel | None = None


def fit_surrogate(
    points: Array,
    scores: Array,
    pending_points: Array,
    is_categorical: Mask,
    deviations: Array,
    generator: np.random.Generator,
) -> Surrogate:
    """Fit the models to `scores`, of which at least one is finite.

    A global model cannot resolve differences that are small against the range of the scores, so
    some calls model only the nearest neighbours of the best point. That region contracts as the
    search converges. `deviations` has one warm start per model, and is updated in place.
    """
    axis_count = len(is_categorical)
    has_succeeded = np.isfinite(scores)
    widths = np.ones(axis_count)
    success_model = None
    if not has_succeeded.all():
        labels = np.where(has_succeeded, 1.0, -1.0)
        success_model = fit_model(points, labels, is_categorical, widths, deviations[SUCCESS_MODEL])
    # Points without a score reduce the variance, so that they do not attract further trials.
    unscored_points = np.vstack([points[~has_succeeded], pending_points])
    points = points[has_succeeded]
    scores = scores[has_succeeded]

    local_count = min(LOCAL_BASE_COUNT + LOCAL_COUNT_PER_AXIS * axis_count, MAX_LOCAL_COUNT)
    is_local = len(points) > local_count and generator.random() < LOCAL_PROBABILITY
    if is_local:
        squared = (points - points[scores.argmax()]) ** 2
        squared[:, is_categorical] = SQUARED_CHOICE_DISTANCE * (squared[:, is_categorical] > 0)
        distances = squared @ np.exp(-2 * LENGTH_SCALE_SPREAD * deviations[GLOBAL_MODEL, :-2])
        nearest = np.argsort(distances, kind="stable")[:local_count]
        nearest = np.union1d(nearest, scores.argmax())
        points = points[nearest]
        scores = scores[nearest]
        extents = np.ptp(points, axis=0)
        extents = np.maximum(extents, MIN_RELATIVE_WIDTH * extents.mean())
        widths = np.where(is_categorical, 1, extents.clip(MIN_WIDTH, 1))
    warm_start = deviations[LOCAL_MODEL if is_local else GLOBAL_MODEL]
    targets = compute_targets(scores)
    model = fit_model(points, targets, is_categorical, widths, warm_start)
    means = targets - model.noise_variance * model.weights
    incumbent = means.max()
    if len(pending_points):
        incumbent = max(incumbent, model.predict_mean(pending_points).max())
    if len(unscored_points):
        model = model.assume_mean(unscored_points)
    ranked_points = points[np.argsort(-means, kind="stable")]
    return Surrogate(
        score_model=model,
        success_model=success_model,
        ranked_points=ranked_points,
        failure_count=int(np.count_nonzero(~has_succeeded)),
        recent_failure_rate=int(np.sum(~has_succeeded[-FAILURE_WINDOW:])) / FAILURE_WINDOW,
        incumbent=incumbent,
        widths=widths,
        is_local=is_local,
    )
