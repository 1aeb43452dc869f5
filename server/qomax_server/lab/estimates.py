"""Estimate statistics over runs, with standard errors."""

import math

import numpy as np

from qomax_server.lab.distributions import FloatArray

type Estimate = tuple[float, float | None]
"""A value and its standard error, which is None for a single sample."""


def estimate_mean(samples: FloatArray) -> Estimate:
    """Return the mean of `samples` and its standard error."""
    if len(samples) == 1:
        return float(samples.mean()), None
    return float(samples.mean()), float(samples.std(ddof=1)) / math.sqrt(len(samples))


def estimate_quantile(samples: FloatArray, order: float) -> Estimate:
    """Return the quantile of `samples` at `order` and its standard error.

    The error is half the distance between the quantiles at `order` ± 1 binomial standard deviation.
    """
    deviation = math.sqrt(order * (1 - order) / len(samples))
    orders = np.clip([order - deviation, order, order + deviation], 0, 1)
    lower_bound, quantile, upper_bound = np.quantile(samples, orders).tolist()
    return quantile, (upper_bound - lower_bound) / 2 if len(samples) > 1 else None
