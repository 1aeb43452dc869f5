"""Estimate which parameters matter, with randomized regression trees and held-out trials.

Each tree chooses its splits on half of the trials. A split is credited with the covariance, on the
other half, between the change that it makes to the prediction and the reward's rank. A split on an
irrelevant parameter therefore earns 0 on average, however many values the parameter has. All trees
grow together, one level at a time, as operations on arrays with one element per tree and trial.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_TREE_COUNT = 32
_MAX_DEPTH = 7
_MIN_CANDIDATE_COUNT = 8
_MAX_CANDIDATE_COUNT = 24

type _Floats = NDArray[np.float64]
type _Indices = NDArray[np.intp]


def compute_importances(
    columns: Sequence[Sequence[float]],
    scores: Sequence[float],
    *,
    is_categorical: Sequence[bool],
    parents: Sequence[int | None],
) -> list[float]:
    """Return, by parameter, the fraction of the variance of the scores' ranks that it explains.

    Args:
        columns: By parameter and trial, the value or the choice's index, or NaN if it is inactive.
        scores: By trial.
        is_categorical: By parameter, whether its values have no order.
        parents: By parameter, the one that activates it. That parent is credited with the
            difference between the trials in which it is active and the others.
    """
    _, rank_indices, tie_counts = np.unique(scores, return_inverse=True, return_counts=True)
    if len(tie_counts) == 1:
        return [0.0] * len(columns)
    ranks = (np.cumsum(tie_counts) - tie_counts / 2)[rank_indices]
    forest = _Forest(np.array(columns), np.array(is_categorical), ranks / ranks.std())
    # The extra element collects the effect of values that are missing for no known reason.
    credits = np.zeros(len(columns) + 1)
    parent_indices = np.array([len(columns) if parent is None else parent for parent in parents])
    for _ in range(_MAX_DEPTH):
        parameters, is_active, is_right = forest.choose_splits()
        for credited, branches in ((parent_indices[parameters], is_active), (parameters, is_right)):
            credits += np.bincount(credited, forest.split_nodes(branches), len(credits))
    fractions = np.maximum(credits[:-1], 0) / forest.held_out_weights.sum()
    return [float(fraction) for fraction in fractions / max(fractions.sum(), 1)]


class _Forest:
    """The node of each pair of a tree and a trial, in flat arrays that are ordered by tree."""

    def __init__(self, columns: _Floats, is_categorical: NDArray[np.bool], targets: _Floats):
        self._rng = np.random.default_rng(0)
        self._columns = columns
        self._is_categorical = is_categorical
        self._targets = np.tile(targets, _TREE_COUNT)
        halves = np.tile(np.arange(len(targets)) % 2.0, (_TREE_COUNT, 1))
        self.held_out_weights = self._rng.permuted(halves, axis=1).ravel()
        self._training_weights = 1 - self.held_out_weights
        self._nodes = np.arange(_TREE_COUNT).repeat(len(targets))

    def choose_splits(self) -> tuple[_Indices, NDArray[np.bool], NDArray[np.bool]]:
        """Try random splits. Return the parameter of each node's best one, and its two tests."""
        nodes = self._nodes
        node_count = int(nodes.max()) + 1
        parameter_count, trial_count = self._columns.shape
        orders = self._rng.random((_TREE_COUNT, parameter_count)).argsort(axis=1)
        sizes = np.bincount(nodes)
        members = nodes.argsort()
        best_gains = np.full(node_count, -1.0)
        best_parameters = np.zeros_like(nodes)
        best_branches = np.zeros_like(nodes)
        candidate_count = np.clip(2 * parameter_count, _MIN_CANDIDATE_COUNT, _MAX_CANDIDATE_COUNT)
        for candidate in range(candidate_count):
            tree_parameters = orders[:, candidate % parameter_count]
            parameters = tree_parameters.repeat(trial_count)
            values = self._columns[tree_parameters].ravel()
            # A number is compared with that of a random trial in the node. A choice is hashed.
            pivots = members[sizes.cumsum() - 1 - self._rng.integers(sizes)]
            is_right = values > values[pivots][nodes]
            is_hashed = self._is_categorical[parameters]
            slopes, offsets = self._rng.random((2, node_count))[:, nodes[is_hashed]]
            hashes = values[is_hashed] * slopes + offsets
            is_right[is_hashed] = hashes - np.floor(hashes) > 0.5
            branches = np.where(np.isnan(values), 0, 1 + is_right)
            gains = self._compute_gains(3 * nodes + branches, node_count)
            is_better = (gains > best_gains)[nodes]
            best_gains = np.maximum(gains, best_gains)
            best_parameters = np.where(is_better, parameters, best_parameters)
            best_branches = np.where(is_better, branches, best_branches)
        return best_parameters, best_branches > 0, best_branches == 2

    def split_nodes(self, branches: NDArray[np.bool]) -> _Floats:
        """Split every node in two, and return each held-out trial's part of the covariance."""
        parents = self._nodes
        children = 2 * parents + branches
        self._nodes = (np.cumsum(np.bincount(children) > 0) - 1)[children]
        parent_means = self._compute_means(parents, self._training_weights, 0.0)
        child_means = self._compute_means(self._nodes, self._training_weights, parent_means)
        residuals = self._targets - self._compute_means(parents, self.held_out_weights, 0.0)
        return self.held_out_weights * (child_means - parent_means) * residuals

    def _compute_gains(self, branches: _Indices, node_count: int) -> _Floats:
        """Return each node's decrease in squared training error, among its active trials."""
        counts, sums = (
            np.bincount(branches, weights, 3 * node_count).reshape(-1, 3)[:, 1:]
            for weights in (self._training_weights, self._training_weights * self._targets)
        )
        left_means, right_means = (sums / np.maximum(counts, 1)).T
        balance = counts.prod(axis=1) / np.maximum(counts.sum(axis=1), 1)
        gains: _Floats = balance * (left_means - right_means) ** 2
        return gains

    def _compute_means(
        self, nodes: _Indices, weights: _Floats, default: _Floats | float
    ) -> _Floats:
        """Return the weighted mean target in each element's node, or `default` if it has none."""
        counts = np.bincount(nodes, weights)[nodes]
        sums = np.bincount(nodes, weights * self._targets)[nodes]
        return np.where(counts > 0, sums / np.maximum(counts, 1), default)
