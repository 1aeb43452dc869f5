"""The model of one arm's costs, which steers proposals away from expensive configurations."""

import math
from typing import NamedTuple

import numpy as np

from qomax_server.samplers.encoding import Array, Encoder
from qomax_server.samplers.observations import Observations
from qomax_server.samplers.regression import Model, fit_model

INTEGER_SLOPE = 2.5
"""The assumed rise of the log cost over the range of an integer parameter.

Integers tend to count work: trees, epochs or layers. Measured costs override the assumption.
"""

REFERENCE_FRACTION = 0.01
"""A cost well below this fraction of the study's limit is negligible."""


class CostModel(NamedTuple):
    """Predicts the logarithm of a cost over the reference cost."""

    residual_model: Model
    slopes: Array

    def predict_penalties(self, points: Array) -> Array:
        """Return log(1 + cost / reference cost) for each of `points`."""
        log_costs = self.residual_model.predict_mean(points) + points @ self.slopes
        penalties: Array = np.logaddexp(0, log_costs)
        return penalties


def fit_cost_model(encoder: Encoder, log_costs: Observations, cost_limit: float) -> CostModel:
    """Fit a model to `log_costs`, which is not empty. `cost_limit` is above 0."""
    points = encoder.encode([entry.params for entry in log_costs.retained])
    slopes = INTEGER_SLOPE * encoder.is_integer
    log_reference = math.log(REFERENCE_FRACTION) + math.log(cost_limit)
    targets = np.array([entry.score - log_reference for entry in log_costs.retained])
    model = fit_model(
        points,
        targets - points @ slopes,
        encoder.is_categorical,
        widths=np.ones(len(slopes)),
        deviations=np.zeros(len(slopes) + 2),
    )
    return CostModel(model, slopes)
