"""The transformation of scores into regression targets."""

import numpy as np

from qomax_server.samplers.encoding import Array

OFFSET_QUANTILE = 1 / 3
"""The transformation is about linear up to this quantile of the gaps, and logarithmic beyond."""


def compute_targets(scores: Array) -> Array:
    """Return -log(gap to the best score + offset), standardized, for finite `scores`.

    The logarithm keeps outliers, such as the loss of a diverged model, from hiding the differences
    among good scores. The result does not depend on the location or the scale of `scores`.
    """
    gaps = scores.max() / 2 - scores / 2  # Halving prevents overflow.
    positive_gaps = np.sort(gaps[gaps > 0])
    if not len(positive_gaps):
        return np.zeros(len(scores))
    offset = positive_gaps[int(OFFSET_QUANTILE * (len(positive_gaps) - 1))]
    larger = np.maximum(gaps, offset)
    targets = -np.log(larger) - np.log1p(np.minimum(gaps, offset) / larger)
    standardized: Array = (targets - targets.mean()) / targets.std()
    return standardized
