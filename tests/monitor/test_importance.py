"""Tests of parameter importance, on functions whose variance decomposition is known."""

import numpy as np
import pytest

from qomax_server.monitor.page.importance import compute_importances

TRIAL_COUNT = 400


@pytest.fixture
def columns():
    return np.random.default_rng(7).random((4, TRIAL_COUNT))


def estimate(columns, scores, categorical=(), parents=(None,) * 4):
    is_categorical = [index in categorical for index in range(4)]
    return compute_importances(columns, scores, is_categorical=is_categorical, parents=parents)


def test_linear_terms_get_their_share_of_the_variance(columns):
    scores = 4 * columns[0] + 2 * columns[1] + columns[2]
    # These are the sample's values of 16/21, 4/21, 1/21 and 0.
    expected_shares = np.corrcoef(columns, scores)[-1, :-1] ** 2
    assert estimate(columns, scores) == pytest.approx(expected_shares, abs=0.05)


def test_result_ignores_monotonic_transformations_of_scores(columns):
    scores = columns[0] + columns[1]
    assert estimate(columns, np.exp(100 * scores)) == estimate(columns, scores)


def test_noise_and_constant_scores_make_no_parameter_important(columns):
    columns[3] = np.floor(columns[3] * 100)  # Many choices can fit any training set.
    noise = np.random.default_rng(8).random(TRIAL_COUNT)
    assert max(estimate(columns, noise, categorical=[3])) < 0.04
    assert estimate(columns, np.ones(TRIAL_COUNT)) == [0] * 4


def test_interaction_without_main_effects_is_shared(columns):
    importances = estimate(columns, (columns[0] - 0.5) * (columns[1] - 0.5))
    assert min(importances[:2]) > 0.2
    assert max(importances[2:]) < 0.02


def test_choices_have_no_order(columns):
    columns[0] = np.floor(columns[0] * 8)
    importances = estimate(columns, columns[0] % 2 + columns[1], categorical=[0])
    assert importances == pytest.approx([0.75, 0.25, 0, 0], abs=0.07)


def test_effect_of_activation_belongs_to_the_parent(columns):
    is_active = columns[0] > 0.5
    columns[0] = is_active
    scores = np.where(is_active, 1 + columns[1], 0)
    columns[1:3, ~is_active] = np.nan
    importances = estimate(columns, scores, categorical=[0], parents=[None, 0, 0, None])
    assert importances == pytest.approx([6 / 7, 1 / 7, 0, 0], abs=0.05)


def test_irrelevant_parameter_that_a_sampler_narrowed_is_not_credited(columns):
    columns[:2, TRIAL_COUNT // 2 :] = 0.9 + 0.1 * columns[:2, TRIAL_COUNT // 2 :]
    assert np.corrcoef(columns[0], columns[1])[0, 1] > 0.4
    importances = estimate(columns, columns[0])
    assert importances[0] > 0.85
    assert importances[1] < 0.1
