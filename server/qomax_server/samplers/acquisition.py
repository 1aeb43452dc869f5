"""Selection of points by expected improvement."""

import math
from collections.abc import Iterator

import numpy as np
from scipy.special import ndtr

from qomax_server.samplers.candidates import mutate_points, sample_global_points
from qomax_server.samplers.encoding import Array, Encoder, Mask, compute_point_key
from qomax_server.samplers.regression import JITTER
from qomax_server.samplers.space import Params
from qomax_server.samplers.surrogate import Surrogate

GLOBAL_COUNT = 160
MUTATION_COUNT = 128
"""The first candidates: from the whole space, and mutations of the best observed points."""

REFINEMENT_COUNT = 96
REFINEMENT_ROUND_COUNT = 2
"""Each round adds mutations of the candidates with the highest acquisition value."""

SUCCESS_EXPONENT = 4
MIN_SUCCESS_PROBABILITY = 0.01
"""The acquisition value is weighted by a power of the predicted probability of success."""

MAX_MARGIN_EXPONENT = 128
"""A second weight is probability * failure margin, to the power of this * failure rate ** 2.

The score model extrapolates improvements into a failing region, which only a high power offsets.
While failures are rare the power is near 0, because good scores often lie next to failures.
"""

COST_PENALTY_WEIGHT = 2
"""With a cost model, a third weight is exp(-this * cost penalty)."""


class CandidatePool:
    """Random candidates with their posterior, from which points are selected one at a time."""

    def __init__(
        self, surrogate: Surrogate, encoder: Encoder, generator: np.random.Generator
    ) -> None:
        self._surrogate = surrogate
        self._encoder = encoder
        self._incumbent = surrogate.incumbent
        axis_count = len(surrogate.widths)
        self._points = np.empty((0, axis_count))
        self._is_active: Mask = np.empty((0, axis_count), dtype=bool)
        self._means = np.empty(0)
        self._variances = np.empty(0)
        self._weights = np.empty(0)
        self._projections = np.empty((len(surrogate.score_model.points), 0))
        """The posterior covariance is the prior covariance minus the Gram matrix of this."""

        widths = surrogate.widths
        is_categorical = encoder.is_categorical
        global_count = 0 if surrogate.is_local else GLOBAL_COUNT
        global_points = sample_global_points(is_categorical, global_count, generator)
        mutations = mutate_points(
            surrogate.ranked_points, widths, is_categorical, MUTATION_COUNT, generator
        )
        self._add_points(np.vstack([global_points, mutations]))
        for _ in range(REFINEMENT_ROUND_COUNT):
            ranked = self._points[np.argsort(-self._compute_acquisition(), kind="stable")]
            self._add_points(
                mutate_points(ranked, widths, is_categorical, REFINEMENT_COUNT, generator)
            )

    def iterate_ranked(self, seen_keys: set[bytes]) -> Iterator[tuple[int, Params]]:
        """Yield the index and configuration of each candidate not in `seen_keys`, best first.

        Their keys are added to `seen_keys`. A mutation that is clipped or inactive equals its
        parent, and a fingerprint does not detect that if a value is continuous.
        """
        for index in np.argsort(-self._compute_acquisition(), kind="stable").tolist():
            key = compute_point_key(self._points[index])
            if key not in seen_keys:
                seen_keys.add(key)
                yield index, self._encoder.decode(self._points[index], self._is_active[index])

    def assume_mean(self, index: int) -> None:
        """Update the posterior as if candidate `index` had scored its mean."""
        kernel = self._surrogate.score_model.kernel
        covariances = kernel.compute_covariance(self._points[index : index + 1], self._points)[0]
        covariances -= self._projections[:, index] @ self._projections
        row = covariances / math.sqrt(max(covariances[index], 0) + JITTER * kernel.variance)
        self._projections = np.vstack([self._projections, row])
        self._variances = self._variances - row**2
        self._incumbent = max(self._incumbent, self._means[index])

    def _add_points(self, points: Array) -> None:
        points, is_active = self._encoder.round_points(points)
        model = self._surrogate.score_model
        covariances = model.kernel.compute_covariance(model.points, points)
        projections = model.inverse_factor @ covariances
        means = model.prior_mean + model.weights @ covariances
        variances = model.kernel.variance - np.einsum("ij,ij->j", projections, projections)
        weights = np.ones(len(points))
        if (success_model := self._surrogate.success_model) is not None:
            probabilities = (1 + success_model.predict_mean(points)) / 2
            probabilities = probabilities.clip(MIN_SUCCESS_PROBABILITY, 1)
            margins = probabilities * self._compute_failure_margins(covariances)
            margin_exponent = MAX_MARGIN_EXPONENT * self._surrogate.recent_failure_rate**2
            weights = probabilities**SUCCESS_EXPONENT * margins**margin_exponent
        if (cost_model := self._surrogate.cost_model) is not None:
            weights *= np.exp(-COST_PENALTY_WEIGHT * cost_model.predict_penalties(points))
        self._points = np.vstack([self._points, points])
        self._is_active = np.vstack([self._is_active, is_active])
        self._means = np.concatenate([self._means, means])
        self._variances = np.concatenate([self._variances, variances])
        self._weights = np.concatenate([self._weights, weights])
        self._projections = np.hstack([self._projections, projections])

    def _compute_failure_margins(self, covariances: Array) -> Array:
        """Return each candidate's relative position from the nearest failure (0) to a success (1).

        The success model is smooth, so it cannot locate the boundary of a failing region once the
        search has converged on it. This ratio of distances does not depend on the scale.
        """
        success_count = len(self._surrogate.ranked_points)
        failure_end = success_count + self._surrogate.failure_count
        nearest_covariances = np.array(
            [covariances[:success_count].max(0), covariances[success_count:failure_end].max(0)]
        )
        correlations = nearest_covariances / self._surrogate.score_model.kernel.variance
        to_success, to_failure = np.sqrt(np.maximum(1 - correlations, JITTER**2))
        margins: Array = to_failure / (to_success + to_failure)
        return margins

    def _compute_acquisition(self) -> Array:
        """Return the augmented expected improvement (Huang, Allen, Notz and Zeng, 2006).

        It discounts points whose uncertainty is small against the noise, as a trial there would
        add little information.
        """
        variances = np.maximum(self._variances, JITTER**2)
        deviations = np.sqrt(variances)
        z = (self._means - self._incumbent) / deviations
        improvements = deviations * (z * ndtr(z) + np.exp(-z * z / 2) / math.sqrt(math.tau))
        noise_variance = self._surrogate.score_model.noise_variance
        discounts = 1 - np.sqrt(noise_variance / (noise_variance + variances))
        acquisition: Array = improvements * discounts * self._weights
        return acquisition
