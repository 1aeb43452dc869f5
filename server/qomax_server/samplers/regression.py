"""Gaussian process regression, with maximum a posteriori hyperparameters."""

from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dpotrf, dtrtri

from qomax_server.samplers.encoding import Array, Mask
from qomax_server.samplers.kernel import Kernel, compute_axis_distances

PRIOR_LENGTH_SCALE = 0.5
"""Times the square root of the number of axes, in widths of the modelled region."""

PRIOR_NOISE_VARIANCE = 0.01
LENGTH_SCALE_SPREAD = 1.0
SIGNAL_VARIANCE_SPREAD = 1.0
NOISE_VARIANCE_SPREAD = 2.5
"""The standard deviations of the log-normal priors."""

MAX_DEVIATION = 4.0
"""In prior standard deviations. It keeps the covariance matrix well conditioned."""

NEWTON_STEP_COUNT = 2
MAX_STEP = 0.25
"""In prior standard deviations. Small steps smooth the estimates over successive fits."""

JITTER = 1e-6


class Model(NamedTuple):
    """The posterior given targets at `points`."""

    kernel: Kernel
    points: Array
    noise_variance: float
    prior_mean: float
    weights: Array
    """The posterior mean is `prior_mean` plus these times the covariances with `points`."""
    inverse_factor: Array
    """The inverse of the lower Cholesky factor of the covariance of the targets."""

    def predict_mean(self, points: Array) -> Array:
        covariances = self.kernel.compute_covariance(self.points, points)
        means: Array = self.prior_mean + self.weights @ covariances
        return means

    def assume_mean(self, points: Array) -> Model:
        """Return the model that has also observed its own mean, without noise, at `points`."""
        all_points = np.vstack([self.points, points])
        noise = np.full(len(all_points), JITTER * self.kernel.variance)
        noise[: len(self.points)] += self.noise_variance
        covariance = self.kernel.compute_covariance(all_points, all_points)
        return self._replace(
            points=all_points,
            weights=np.concatenate([self.weights, np.zeros(len(points))]),
            inverse_factor=invert_cholesky_factor(covariance + np.diag(noise)),
        )


def invert_cholesky_factor(covariance: Array) -> Array:
    """Return the inverse of the lower Cholesky factor, adding jitter if rounding requires it."""
    factor, status = dpotrf(covariance, lower=True)
    for exponent in range(7):
        if status == 0:
            break
        jitter = JITTER * 10**exponent * covariance.diagonal()
        factor, status = dpotrf(covariance + np.diag(jitter), lower=True)
    inverse: Array = dtrtri(factor, lower=True)[0]
    return inverse


def fit_model(
    points: Array, targets: Array, is_categorical: Mask, widths: Array, deviations: Array
) -> Model:
    """Fit a model with a few Newton steps on the log posterior of its hyperparameters.

    The Hessian is approximated by the average information matrix (Gilmour, Thompson and Cullis,
    1995), which is positive definite and costs about as much as the gradient.

    Args:
        points: The inputs.
        targets: The outputs, with a variance of about 1.
        is_categorical: By axis.
        widths: By axis, the extent of the modelled region.
        deviations: The log length scales, log signal variance and log noise variance, in standard
            deviations from their prior means. The warm start, which is updated in place.
    """
    point_count, axis_count = points.shape
    axis_distances = compute_axis_distances(points, is_categorical)
    flat_distances = axis_distances.reshape(axis_count, -1)
    prior_scales = PRIOR_LENGTH_SCALE * np.sqrt(axis_count) * widths
    medians = np.concatenate([prior_scales, [1, PRIOR_NOISE_VARIANCE]])
    spreads = np.full(axis_count + 2, LENGTH_SCALE_SPREAD)
    spreads[-2:] = SIGNAL_VARIANCE_SPREAD, NOISE_VARIANCE_SPREAD
    remaining_steps = NEWTON_STEP_COUNT
    while True:
        values = medians * np.exp(deviations * spreads)
        variance, noise_variance = values[-2:]
        precisions = 5 / values[:-2] ** 2
        squared = (precisions @ flat_distances).reshape(point_count, point_count)
        distances = np.sqrt(squared)
        decay = variance * np.exp(-distances)
        signal = (1 + distances + squared / 3) * decay
        inverse_factor = invert_cholesky_factor(signal + noise_variance * np.eye(point_count))
        inverse = inverse_factor.T @ inverse_factor
        # The generalized least squares mean is not biased by the cluster around the best point.
        row_sums = inverse.sum(axis=0)
        prior_mean = row_sums @ targets / row_sums.sum()
        weights = inverse @ (targets - prior_mean)
        if not remaining_steps:
            kernel = Kernel(is_categorical, values[:-2], variance)
            return Model(kernel, points, noise_variance, prior_mean, weights, inverse_factor)
        remaining_steps -= 1

        # The covariance's derivative by log length scale i is slope * precision i * distances i.
        slope = (1 + distances) * decay / 3
        residual = np.outer(weights, weights) - inverse
        gradient = np.empty(axis_count + 2)
        gradient[:-2] = precisions * (flat_distances @ (residual * slope).ravel())
        gradient[-2:] = np.vdot(residual, signal), noise_variance * residual.trace()
        directions = np.empty((axis_count + 2, point_count))
        directions[:-2] = np.einsum("aij,ij->ai", axis_distances, slope * weights)
        directions[:-2] *= precisions[:, None]
        directions[-2:] = signal @ weights, noise_variance * weights
        directions *= spreads[:, None]
        information = directions @ inverse @ directions.T / 2 + np.eye(axis_count + 2)
        step = np.linalg.solve(information, gradient * spreads / 2 - deviations)
        deviations += step.clip(-MAX_STEP, MAX_STEP)
        deviations.clip(-MAX_DEVIATION, MAX_DEVIATION, out=deviations)
