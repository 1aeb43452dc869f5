"""Tuning tasks for comparing samplers: scikit-learn model selection and standard test functions.

Every task minimizes a loss. Spaces have the form of a study file's `space` tables. The constants
of the sampler and of the policy were tuned on other data sets and other functions.
"""

import math
import random
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from sklearn import config_context, datasets
from sklearn.ensemble import ExtraTreesClassifier, GradientBoostingRegressor
from sklearn.linear_model import ElasticNet, SGDClassifier
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

type Params = Mapping[str, Any]
type Space = dict[str, dict[str, Any]]
type DataSetLoader = Callable[[], tuple[np.ndarray, np.ndarray]]

MAX_TRAINING_ROWS = 300
MAX_SVM_ITERATIONS = 3000
NOISE_FRACTION = 0.05
"""The noise's standard deviation, over the gap between the median loss and the minimum."""


@dataclass(frozen=True)
class Task:
    """A search space per arm, and an objective that raises an exception for a failed trial."""

    name: str
    spaces: dict[str, Space]
    objective: Callable[[str, Params], float]
    noise_free_objective: Callable[[str, Params], float]
    """Evaluates the configuration that a search selected with `objective`."""


def define_float(low: float, high: float, **options: Any) -> dict[str, Any]:
    return {"type": "float", "low": low, "high": high, **options}


def define_int(low: int, high: int, **options: Any) -> dict[str, Any]:
    return {"type": "int", "low": low, "high": high, **options}


def define_categorical(*choices: Any) -> dict[str, Any]:
    return {"type": "categorical", "choices": list(choices)}


SVM_SPACE: Space = {
    "kernel": define_categorical("rbf", "poly", "sigmoid"),
    "C": define_float(1e-3, 1e3, log=True),
    "gamma": define_float(1e-5, 10, log=True),
    "degree": define_int(2, 5, when={"kernel": ["poly"]}),
    "coef0": define_float(-1, 1, when={"kernel": ["poly", "sigmoid"]}),
}
NEIGHBORS_SPACE: Space = {
    "n_neighbors": define_int(1, 50, log=True),
    "weights": define_categorical("uniform", "distance"),
    "p": define_int(1, 2),
}
TREE_SPACE: Space = {
    "max_depth": define_int(1, 20),
    "min_samples_split": define_int(2, 40, log=True),
    "min_samples_leaf": define_int(1, 40, log=True),
    "max_features": define_float(0.05, 1),
}
SGD_SPACE: Space = {
    "loss": define_categorical("hinge", "log_loss", "modified_huber"),
    "penalty": define_categorical("l2", "l1", "elasticnet"),
    "alpha": define_float(1e-7, 1, log=True),
    "l1_ratio": define_float(0, 1, when={"penalty": ["elasticnet"]}),
    "learning_rate": define_categorical("optimal", "constant", "invscaling"),
    "eta0": define_float(1e-5, 1, log=True, when={"learning_rate": ["constant", "invscaling"]}),
}
FOREST_SPACE: Space = {
    **TREE_SPACE,
    "criterion": define_categorical("gini", "entropy"),
    "bootstrap": define_categorical(False, True),
}
BOOSTING_SPACE: Space = {
    "n_estimators": define_int(5, 40, log=True),
    "learning_rate": define_float(0.01, 1, log=True),
    "max_depth": define_int(1, 6),
    "min_samples_leaf": define_int(1, 40, log=True),
    "subsample": define_float(0.3, 1),
    "max_features": define_float(0.1, 1),
}
ELASTIC_NET_SPACE: Space = {
    "alpha": define_float(1e-5, 10, log=True),
    "l1_ratio": define_float(0.01, 1),
}
SVR_SPACE: Space = {**SVM_SPACE, "epsilon": define_float(1e-3, 1, log=True)}

CLASSIFIERS: dict[str, tuple[Callable[..., Any], Space]] = {
    "svm": (partial(SVC, max_iter=MAX_SVM_ITERATIONS), SVM_SPACE),
    "neighbors": (partial(KNeighborsClassifier, algorithm="brute"), NEIGHBORS_SPACE),
    "tree": (partial(DecisionTreeClassifier, random_state=0), TREE_SPACE),
    "sgd": (partial(SGDClassifier, max_iter=20, random_state=0), SGD_SPACE),
    "forest": (partial(ExtraTreesClassifier, n_estimators=12, random_state=0), FOREST_SPACE),
}
REGRESSORS: dict[str, tuple[Callable[..., Any], Space]] = {
    "svm": (partial(SVR, max_iter=MAX_SVM_ITERATIONS), SVR_SPACE),
    "neighbors": (partial(KNeighborsRegressor, algorithm="brute"), NEIGHBORS_SPACE),
    "tree": (partial(DecisionTreeRegressor, random_state=0), TREE_SPACE),
    "elastic_net": (partial(ElasticNet, max_iter=200), ELASTIC_NET_SPACE),
    "boosting": (partial(GradientBoostingRegressor, random_state=0), BOOSTING_SPACE),
}

CLASSIFICATION_DATA_SETS: dict[str, DataSetLoader] = {
    "digits": partial(datasets.load_digits, return_X_y=True),
    "breast_cancer": partial(datasets.load_breast_cancer, return_X_y=True),
    "wine": partial(datasets.load_wine, return_X_y=True),
    "gaussian_quantiles": partial(
        datasets.make_gaussian_quantiles, n_samples=900, n_features=6, random_state=1
    ),
    "clusters": partial(
        datasets.make_classification, 900, 25, n_informative=8, n_classes=4, random_state=1
    ),
}
REGRESSION_DATA_SETS: dict[str, DataSetLoader] = {
    "diabetes": partial(datasets.load_diabetes, return_X_y=True),
    "friedman1": partial(datasets.make_friedman1, 900, noise=1, random_state=1),
    "sparse_uncorrelated": partial(datasets.make_sparse_uncorrelated, 900, random_state=1),
}
MODEL_TASK_NAMES = [*CLASSIFICATION_DATA_SETS, *REGRESSION_DATA_SETS]


def create_model_task(name: str, seed: int = 0) -> Task:
    """Create the task for a name in `MODEL_TASK_NAMES`. `seed` selects the validation split.

    The loss is the validation error rate, or the mean squared error of the standardized target.
    """
    is_regression = name in REGRESSION_DATA_SETS
    features, targets = (CLASSIFICATION_DATA_SETS | REGRESSION_DATA_SETS)[name]()
    if is_regression:
        targets = (targets - targets.mean()) / targets.std()
    training_count = min(MAX_TRAINING_ROWS, len(targets) // 2)
    training_x, validation_x, training_y, validation_y = train_test_split(
        StandardScaler().fit_transform(features),
        targets,
        train_size=training_count,
        test_size=min(2 * MAX_TRAINING_ROWS, len(targets) - training_count),
        random_state=seed,
    )
    families = REGRESSORS if is_regression else CLASSIFIERS

    def compute_loss(arm: str, params: Params) -> float:
        with (
            warnings.catch_warnings(action="ignore"),
            config_context(assume_finite=True, skip_parameter_validation=True),
        ):
            model = families[arm][0](**params).fit(training_x, training_y)
            predictions = model.predict(validation_x)
        if is_regression:
            return float(np.mean((predictions - validation_y) ** 2))
        return float(np.mean(predictions != validation_y))

    spaces = {arm: space for arm, (_, space) in families.items()}
    return Task(name, spaces, compute_loss, compute_loss)


# Each function has its minimum, 0, at the origin, and is scaled for inputs of about [-1, 1].


def compute_sphere(x: np.ndarray) -> float:
    return float(x @ x)


def compute_rosenbrock(x: np.ndarray) -> float:
    z = 2 * x + 1
    return float(np.sum(100 * (z[1:] - z[:-1] ** 2) ** 2 + (1 - z[:-1]) ** 2))


def compute_ackley(x: np.ndarray) -> float:
    z = 32 * x
    envelope = 20 * np.exp(-0.2 * np.sqrt(np.mean(z**2)))
    return float(20 + math.e - envelope - np.exp(np.mean(np.cos(math.tau * z))))


def compute_rastrigin(x: np.ndarray) -> float:
    z = 5.12 * x
    return float(np.sum(z**2 + 10 - 10 * np.cos(math.tau * z)))


def compute_levy(x: np.ndarray) -> float:
    w = 1 + 2.5 * x
    inner = np.sum((w[:-1] - 1) ** 2 * (1 + 10 * np.sin(math.pi * w[:-1] + 1) ** 2))
    last = (w[-1] - 1) ** 2 * (1 + np.sin(math.tau * w[-1]) ** 2)
    return float(np.sin(math.pi * w[0]) ** 2 + inner + last)


def compute_griewank(x: np.ndarray) -> float:
    z = 600 * x
    return float(1 + z @ z / 4000 - np.prod(np.cos(z / np.sqrt(np.arange(1, len(z) + 1)))))


FUNCTIONS: dict[str, Callable[[np.ndarray], float]] = {
    "sphere": compute_sphere,
    "rosenbrock": compute_rosenbrock,
    "ackley": compute_ackley,
    "rastrigin": compute_rastrigin,
    "levy": compute_levy,
    "griewank": compute_griewank,
}
FUNCTION_DIMENSIONS = (2, 5, 10, 30)


def create_function_task(name: str, dimension: int, *, noisy: bool, seed: int = 0) -> Task:
    """Create a one-arm task for a name in `FUNCTIONS`. `seed` selects the optimum and the noise."""
    generator = np.random.default_rng([seed, dimension])
    optimum = generator.uniform(0.2, 0.7, dimension) * generator.choice([-1, 1], dimension)
    function = FUNCTIONS[name]
    uniform_losses = [function(x - optimum) for x in generator.uniform(-1, 1, (101, dimension))]
    noise_scale = NOISE_FRACTION * float(np.median(uniform_losses)) if noisy else 0.0
    space = {f"x{index}": define_float(-1, 1) for index in range(dimension)}
    noise_generator = random.Random(seed)

    def compute_loss(arm: str, params: Params) -> float:
        return function(np.array([params[key] for key in space]) - optimum)

    def compute_noisy_loss(arm: str, params: Params) -> float:
        return compute_loss(arm, params) + noise_generator.gauss(0, noise_scale)

    task_name = f"{name}-{dimension}{'-noisy' if noisy else ''}"
    return Task(task_name, {name: space}, compute_noisy_loss, compute_loss)
