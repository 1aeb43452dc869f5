"""The parameters that workers receive, and what the sampler learns from."""

import asyncio
import math
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

import qomax
from qomax import Categorical, Float, Int
from qomax_server.policies import POLICIES
from tests.search_spaces.spaces import (
    ARMS,
    SQUARE,
    compute_distance,
    compute_loss,
    list_configurations,
)

FINITE_ARMS = {
    "small": {"k": Int(1, 3)},
    "large": {"kind": Categorical(["a", "b"]), "k": Int(1, 26, when={"kind": ["a"]})},
}
FINITE_SIZE = 3 + 27


def count_distinct(study):
    return len({repr(configuration) for configuration in list_configurations(study)})


def build_record(index, params, reward):
    now = datetime.now(UTC)
    return qomax.Record(
        f"row-{index}", "square", "completed", reward, None, {}, None, "", now, None, None, params
    )


def test_model_based_sampler_beats_the_random_one(client, study_name):
    best_rewards = {}
    for sampler in (None, "random"):
        study = client.create_study(
            f"{study_name}-{sampler}",
            ARMS,
            direction="minimize",
            budget=80,
            seed=1,
            sampler=sampler,
        )
        study.optimize(compute_loss)
        best = study.status().best
        assert (best.arm, best.params["kernel"], best.params["max_iter"]) == ("svm", "rbf", 5000)
        best_rewards[sampler] = best.reward
    assert best_rewards[None] < min(0.01, best_rewards["random"])


def test_async_client_gets_the_same_trials_as_the_blocking_one(shared_server, client, study_name):
    async def run_study():
        async with qomax.AsyncClient(shared_server.address) as async_client:
            study = await async_client.create_study(f"{study_name}-async", ARMS, budget=40, seed=3)
            await study.enqueue_trial("knn", {"n_neighbors": 5})
            await study.optimize(compute_loss)
            return [(record.arm, record.params) async for record in study.history()]

    study = client.create_study(study_name, ARMS, budget=40, seed=3)
    study.enqueue_trial("knn", {"n_neighbors": 5})
    study.optimize(compute_loss)
    assert asyncio.run(run_study()) == list_configurations(study)


@pytest.mark.parametrize("policy", POLICIES)
def test_every_policy_tries_each_configuration_before_any_repeat(client, study_name, policy):
    study = client.create_study(study_name, FINITE_ARMS, policy=policy, budget=FINITE_SIZE)
    study.optimize(lambda trial: (trial.arm == "small") + trial.params.get("k", 0) / 100)
    assert count_distinct(study) == FINITE_SIZE
    study.set_budget(FINITE_SIZE + 10)
    study.optimize(lambda trial: 0)
    assert study.status().completed == FINITE_SIZE + 10


@pytest.mark.parametrize("sampler", ["gaussian-process", "random"])
@pytest.mark.parametrize("trials_per_call", [1, 7])
def test_parallel_workers_do_not_repeat(client, study_name, sampler, trials_per_call):
    study = client.create_study(study_name, FINITE_ARMS, budget=FINITE_SIZE, sampler=sampler)

    def run_worker(_):
        while trials := study.next_arms(trials_per_call):
            study.report_many({trial.id: trial.params.get("k", 0) for trial in trials})

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run_worker, range(8)))
    assert count_distinct(study) == FINITE_SIZE


def test_released_and_voided_configurations_are_untried(client, study_name):
    study = client.create_study(study_name, {"a": {"k": Int(1, 10)}}, budget=10)
    released, voided, *others = study.next_arms(10)
    study.report_many({trial.id: trial.params["k"] for trial in (voided, *others)})
    released.release()
    study.void([voided.id])
    assert {t.params["k"] for t in study.next_arms(2)} == {released.params["k"], voided.params["k"]}
    assert [r.params for r in study.history(state="voided")] == [voided.params]


def test_sampler_avoids_a_failing_region(client, study_name):
    study = client.create_study(study_name, SQUARE, direction="minimize", budget=100, seed=1)
    # The reward improves towards the boundary of the failing half.
    study.optimize(lambda t: math.nan if t.params["x"] > 0 else compute_distance(t))
    states = Counter(record.state for record in list(study.history())[50:])
    assert states["failed"] < 25
    assert study.status().best.reward < 1.1


def test_sampler_learns_from_imported_rows_that_fit(client, study_name):
    study = client.create_study(study_name, SQUARE, direction="minimize", seed=1)
    generator = random.Random(0)
    points = [{"x": generator.uniform(-6, 6), "y": generator.uniform(-6, 6)} for _ in range(80)]
    records = [
        build_record(index, point, math.hypot(point["x"] - 1, point["y"] + 2))
        for index, point in enumerate(points)
    ]
    records += [build_record(80, {"x": "text"}, 9), build_record(81, 1.5, 9)]
    assert study.import_records(records) == 82
    assert [record.params for record in study.history()] == [record.params for record in records]
    assert compute_distance(study.next_arm()) < 0.5


def test_fingerprints_of_a_continuous_space_do_not_block_proposals(client, study_name):
    study = client.create_study(study_name, {"a": {"x": Float(0, 1)}}, budget=60, seed=1)
    study.optimize(lambda trial: trial.params["x"])
    assert study.status().best.reward > 0.999
    assert count_distinct(study) == 60
