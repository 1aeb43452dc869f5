"""Trials that a user enqueues."""

import pytest

import qomax
from tests.search_spaces.spaces import ARMS


@pytest.fixture
def study(client, study_name):
    return client.create_study(study_name, ARMS | {"plain": {"depth": 3}}, seed=1)


def test_enqueued_trials_run_first_in_order_and_once(study):
    for _ in range(2):
        study.enqueue_trial("knn", {"n_neighbors": 5})
        study.enqueue_trial("knn", {"n_neighbors": 5.0})
        study.enqueue_trial("svm", {"degree": 4, "max_iter": 5000})
        study.enqueue_trial("plain")
    knn, svm, plain = study.next_arms(3)
    assert (knn.arm, knn.params) == ("knn", {"n_neighbors": 5})
    assert svm.params == {"max_iter": 5000, "kernel": "poly", "degree": 4, "C": svm.params["C"]}
    assert (plain.arm, plain.params) == ("plain", {"depth": 3})
    study.report_many({trial.id: 1 for trial in (knn, svm, plain)})
    study.enqueue_trial("knn", {"n_neighbors": 5})
    assert knn.params not in [trial.params for trial in study.next_arms(20)]


@pytest.mark.parametrize(
    ("arm", "params", "message"),
    [
        ("knn", {"n_neighbors": 51}, "arm 'knn', parameter 'n_neighbors': value 51"),
        ("knn", {"n_neighbours": 5}, "arm 'knn', parameter 'n_neighbours': has value 5"),
        ("svm", {"kernel": "linear"}, "arm 'svm', parameter 'kernel': value 'linear'"),
        ("svm", {"kernel": "rbf", "degree": 3}, "arm 'svm', parameter 'degree': has value 3"),
        ("svm", {"max_iter": 7}, "arm 'svm', parameter 'max_iter': value 7"),
        ("plain", {"width": 7}, "arm 'plain', parameter 'width': has value 7"),
        ("forest", {}, "no arm 'forest'"),
        ("knn", [5], "must be a JSON object"),
    ],
)
def test_invalid_trial_is_rejected_every_time(study, arm, params, message):
    for _ in range(2):
        with pytest.raises(qomax.InvalidArgument, match=message):
            study.enqueue_trial(arm, params)


def test_released_trial_is_retried_up_to_three_attempts(study):
    study.enqueue_trial("svm", {"C": 0.125})
    values = []
    for _ in range(4):
        with study.next_arm() as trial:
            values.append(trial.params.get("C") == 0.125)
    assert values == [True, True, True, False]


def test_keyed_or_late_result_does_not_run_the_trial_twice(study):
    study.enqueue_trial("svm", {"C": 0.125})
    study.next_arm(key="job").release()
    trial = study.next_arm(key="job")
    assert trial.params["C"] == 0.125
    assert study.next_arm().params.get("C") != 0.125
    trial.release()
    trial.report(1)
    assert study.next_arm().params.get("C") != 0.125


def test_trial_of_a_paused_arm_waits(study):
    study.enqueue_trial("svm", {"C": 0.125})
    study.pause_arm("svm")
    assert "svm" not in {trial.arm for trial in study.next_arms(5)}
    study.resume_arm("svm")
    assert study.next_arm().params["C"] == 0.125
