"""The Matérn 5/2 kernel, with Hamming distance on categorical axes."""

from typing import NamedTuple

import numpy as np

from qomax_server.samplers.encoding import Array, Mask

CHOICE_TOLERANCE = 1e-9
"""Positions closer than this are the same choice."""

SQUARED_CHOICE_DISTANCE = 0.5


def compute_axis_distances(points: Array, is_categorical: Mask) -> Array:
    """Return the squared distances between all `points`, with shape (axes, points, points)."""
    columns = np.ascontiguousarray(points.T)
    distances = columns[:, :, None] - columns[:, None, :]
    distances *= distances
    is_different = distances[is_categorical] > CHOICE_TOLERANCE**2
    distances[is_categorical] = SQUARED_CHOICE_DISTANCE * is_different
    return distances


class Kernel(NamedTuple):
    is_categorical: Mask
    length_scales: Array
    variance: float

    def compute_covariance(self, left: Array, right: Array) -> Array:
        """Return the matrix of covariances between the points in `left` and in `right`."""
        scales = np.sqrt(5) * ~self.is_categorical / self.length_scales
        # Centering avoids cancellation when the length scales are small.
        scaled_left = (left - left[0]) * scales
        scaled_right = (right - left[0]) * scales
        squared = (-2 * scaled_left) @ scaled_right.T
        squared += np.einsum("ij,ij->i", scaled_left, scaled_left)[:, None]
        squared += np.einsum("ij,ij->i", scaled_right, scaled_right)
        for axis in np.flatnonzero(self.is_categorical):
            is_different = np.abs(left[:, axis, None] - right[:, axis]) > CHOICE_TOLERANCE
            squared += is_different * (5 * SQUARED_CHOICE_DISTANCE / self.length_scales[axis] ** 2)
        distances = np.sqrt(np.abs(squared))
        covariance: Array = (1 + distances + squared / 3) * np.exp(-distances) * self.variance
        return covariance
