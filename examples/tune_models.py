"""A worker that tunes real models. Run `make serve`, then any number of instances.

Each trial cross-validates one model on handwritten digits. qomax chooses the model family and its
parameters.
"""

from sklearn.datasets import load_digits
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier
from threadpoolctl import threadpool_limits

import qomax

MODEL_BY_FAMILY = {
    "svm": SVC,
    "forest": ExtraTreesClassifier,
    "knn": KNeighborsClassifier,
    "linear": RidgeClassifier,
    "tree": DecisionTreeClassifier,
}
TREE_PARAMS = {"max_depth": qomax.Int(3, 30), "max_features": qomax.Int(2, 32), "random_state": 0}
ARMS = {
    "svm": {
        "kernel": qomax.Categorical(["rbf", "poly"]),
        "C": qomax.Float(0.1, 1000, log=True),
        "gamma": qomax.Float(1e-5, 1e-2, log=True),
        "degree": qomax.Int(2, 5, when={"kernel": ["poly"]}),
    },
    "forest": TREE_PARAMS | {"n_estimators": qomax.Int(10, 60)},
    "knn": {
        "n_neighbors": qomax.Int(1, 30, log=True),
        "weights": qomax.Categorical(["uniform", "distance"]),
    },
    "linear": {"alpha": qomax.Float(0.01, 1e5, log=True)},
    "tree": TREE_PARAMS,
}
IMAGES, LABELS = load_digits(return_X_y=True)
FOLDS = StratifiedKFold(3, shuffle=True, random_state=0)


def evaluate_accuracy(trial: qomax.Trial) -> float:
    model = MODEL_BY_FAMILY[trial.arm](**trial.params)
    return float(cross_val_score(model, IMAGES, LABELS, cv=FOLDS).mean())


def create_study(client: qomax.Client, budget: int = 150) -> qomax.Study:
    """Create the study, or join it if another worker has created it."""
    return client.create_study("digits", ARMS, budget=budget)


def run_worker(study: qomax.Study) -> None:
    with threadpool_limits(1):  # One thread per worker avoids oversubscribing the cores.
        study.optimize(evaluate_accuracy)


if __name__ == "__main__":
    with qomax.Client() as client:
        study = create_study(client)
        print("Running. Check the progress with: qomax status digits")
        run_worker(study)
        if best := study.status().best:
            print(f"Best: {best.arm}, accuracy {best.reward:.4f}, with {best.params}")
