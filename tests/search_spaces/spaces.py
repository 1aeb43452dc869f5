"""Search spaces and objectives that several tests share."""

import math

import qomax

ARMS = {
    "svm": {
        "kernel": qomax.Categorical(["rbf", "poly"]),
        "C": qomax.Float(1e-3, 1e3, log=True),
        "degree": qomax.Int(2, 5, when={"kernel": ["poly"]}),
        "max_iter": 5000,
    },
    "knn": {"n_neighbors": qomax.Int(1, 50, log=True)},
}
SQUARE = {"square": {"x": qomax.Float(-5, 5), "y": qomax.Float(-5, 5)}}


def compute_loss(trial):
    """Return a loss for `ARMS`, with a minimum of 0 at kernel rbf and C 10."""
    params = trial.params
    if trial.arm == "knn":
        return 1 + abs(math.log(params["n_neighbors"] / 7))
    return abs(math.log10(params["C"]) - 1) + params.get("degree", 0) / 4


def compute_distance(trial):
    """Return a loss for `SQUARE`, with a minimum of 0 at (1, -2)."""
    return math.hypot(trial.params["x"] - 1, trial.params["y"] + 2)


def list_configurations(study):
    return [(record.arm, record.params) for record in study.history()]
