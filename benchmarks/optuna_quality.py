"""Compare `qomax.optuna` with Optuna's TPE alone, at equal trial counts.

A method is `tpe`, `tpe-group` (TPE's option for conditional spaces) or a qomax policy. All tune
the same objective, in which the model family is a categorical parameter. Each seed has its own
split of the data, which the methods share, so their differences are paired.
"""

import itertools
import json
import math
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import optuna
import sklearn
from scipy import stats
from sklearn import datasets, linear_model, neighbors, svm, tree
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

import qomax
import qomax.optuna
import qomax_server

CLASSIFICATION = {
    "breast-cancer": partial(datasets.load_breast_cancer, return_X_y=True),
    "digits": partial(datasets.load_digits, return_X_y=True),
}
REGRESSION = {
    "diabetes": partial(datasets.load_diabetes, return_X_y=True),
    "friedman1": partial(datasets.make_friedman1, 500, noise=1, random_state=0),
}
DATASETS = CLASSIFICATION | REGRESSION
FAMILIES = {
    "svm": (svm.SVC, svm.SVR),
    "knn": (neighbors.KNeighborsClassifier, neighbors.KNeighborsRegressor),
    "tree": (tree.DecisionTreeClassifier, tree.DecisionTreeRegressor),
    "linear": (linear_model.RidgeClassifier, linear_model.Ridge),
}
MAX_ROW_COUNT = 600
BUDGETS = 50, 100, 200
BASELINE = "tpe"

type Objective = Callable[[optuna.Trial], float]


def suggest_params(trial: optuna.Trial, family: str) -> dict[str, Any]:
    match family:
        case "svm":
            return {
                "C": trial.suggest_float("C", 1e-2, 1e3, log=True),
                "gamma": trial.suggest_float("gamma", 1e-4, 1, log=True),
                "kernel": trial.suggest_categorical("kernel", ["rbf", "poly", "sigmoid"]),
                "max_iter": 5000,
            }
        case "knn":
            return {
                "n_neighbors": trial.suggest_int("n_neighbors", 1, 50, log=True),
                "weights": trial.suggest_categorical("weights", ["uniform", "distance"]),
            }
        case "tree":
            return {
                "max_depth": trial.suggest_int("max_depth", 1, 20),
                "min_samples_leaf": trial.suggest_int("min_samples_leaf", 1, 30, log=True),
                "max_features": trial.suggest_float("max_features", 0.1, 1),
                "random_state": 0,
            }
    return {"alpha": trial.suggest_float("alpha", 1e-3, 1e4, log=True)}


def create_objective(dataset: str, seed: int) -> Objective:
    """Return an objective: the test-split error rate or 1 − R², in percent."""
    x, y = DATASETS[dataset]()
    is_regression = dataset in REGRESSION
    split_size = min(len(y), MAX_ROW_COUNT) // 2
    y = (y - y.mean()) / y.std() if is_regression else y
    x_train, x_test, y_train, y_test = train_test_split(
        StandardScaler().fit_transform(x),
        y,
        train_size=split_size,
        test_size=split_size,
        random_state=seed,
    )

    def compute_loss(trial: optuna.Trial) -> float:
        family = trial.suggest_categorical("family", list(FAMILIES))
        model = FAMILIES[family][is_regression](**suggest_params(trial, family))
        return 100 * (1 - float(model.fit(x_train, y_train).score(x_test, y_test)))

    return compute_loss


def run_search(client: qomax.Client, method: str, objective: Objective, seed: int) -> list[float]:
    """Run one search, and return each trial's loss in order."""
    if method in (BASELINE, "tpe-group"):
        sampler = optuna.samplers.TPESampler(seed=seed, group=method != BASELINE)
        optuna_study = optuna.create_study(sampler=sampler)
        optuna_study.optimize(objective, n_trials=max(BUDGETS))
        return [trial.values[0] for trial in optuna_study.trials]
    study = client.create_study(
        "quality", list(FAMILIES), policy=method, direction="minimize", seed=seed
    )
    qomax.optuna.optimize(study, objective, "family", n_trials=max(BUDGETS))
    losses = [math.inf if record.reward is None else record.reward for record in study.history()]
    client.delete_study(study.name)
    return losses


def print_table(runs: list[dict[str, Any]], methods: list[str]) -> None:
    best_losses = defaultdict(list)
    for run in runs:
        best_losses[run["data"], run["method"]].append(run["best"])
    click.echo(f"| data | trials | {BASELINE} | {' | '.join(methods)} |")
    click.echo("|---" * (len(methods) + 3) + "|")
    for dataset, (column, budget) in itertools.product(DATASETS, enumerate(BUDGETS)):
        baseline = np.array(best_losses[dataset, BASELINE])[:, column]
        cells = [dataset, str(budget), f"{baseline.mean():.2f}"]
        for method in methods:
            differences = np.array(best_losses[dataset, method])[:, column] - baseline
            margin = stats.sem(differences) * stats.t.ppf(0.975, len(differences) - 1)
            cells.append(f"{differences.mean():+.2f} ± {margin:.2f}")
        click.echo(f"| {' | '.join(cells)} |")
    click.echo(f"\nThe mean best loss of {BASELINE}, and the others' differences (95% intervals).")


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--method", "methods", multiple=True, default=["qomax-sda", "tail-rank"])
@click.option("--seeds", "seed_count", type=click.IntRange(min=2), default=20)
@click.option(
    "--cache", "cache_path", type=Path, help="A file that stores finished runs for reuse."
)
def main(methods: tuple[str, ...], seed_count: int, cache_path: Path | None) -> None:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    warnings.simplefilter("ignore", sklearn.exceptions.ConvergenceWarning)
    warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
    lines = cache_path.read_text().splitlines() if cache_path and cache_path.exists() else []
    cached_runs = {(run["seed"], run["data"], run["method"]): run for run in map(json.loads, lines)}
    runs = []
    with qomax_server.local() as client, threadpool_limits(1):
        for seed, dataset, method in itertools.product(
            range(seed_count), DATASETS, [BASELINE, *methods]
        ):
            if not (run := cached_runs.get((seed, dataset, method))):
                losses = run_search(client, method, create_objective(dataset, seed), seed)
                best_losses = [min(losses[:budget]) for budget in BUDGETS]
                run = {"seed": seed, "data": dataset, "method": method, "best": best_losses}
                if cache_path:
                    with cache_path.open("a") as file:
                        print(json.dumps(run), file=file)
            runs.append(run)
    print_table(runs, list(methods))


if __name__ == "__main__":
    main()
