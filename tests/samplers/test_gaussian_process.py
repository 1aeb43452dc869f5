"""The model-based sampler, driven as the server drives it."""

import math
import random
import statistics
from itertools import combinations

import pytest
from threadpoolctl import threadpool_limits

from qomax_server.samplers.gaussian_process import propose
from qomax_server.samplers.observations import Observations
from qomax_server.samplers.schedule import get_proposal_count
from qomax_server.samplers.space import Categorical, Float, Int, SearchSpace

pytestmark = pytest.mark.filterwarnings("error")

CUBE = {name: Float(0, 1) for name in "xyz"}


@pytest.fixture(autouse=True, scope="module")
def limit_blas_threads():
    with threadpool_limits(1):
        yield


class Search:
    def __init__(self, parameters, seed=0):
        self.space = SearchSpace(parameters)
        self.observations = Observations()
        self.tried = set()
        self.model_state = []
        self.seed = seed * 1_000_000
        self.history = []
        self.best_score = -math.inf

    def request_proposals(self, count, pending=()):
        self.seed += 1
        proposals, self.model_state = propose(
            self.space, self.observations, pending, self.tried, self.model_state, count, self.seed
        )
        assert len(proposals) == count
        assert all(repr(self.space.project(params)) == repr(params) for params in proposals)
        return proposals

    def run_trials(self, objective, trial_count):
        queue = []
        for _ in range(trial_count):
            queue = queue or self.request_proposals(get_proposal_count(len(self.history)))
            params = queue.pop(0)
            score = objective(params)
            self.tried.add(self.space.get_fingerprint(params))
            self.observations.add(params, score)
            self.history.append((params, score))
            if score > self.best_score:
                self.best_score = score
                queue = []
        return self


def score_sphere(params):
    return -sum((value - 0.3) ** 2 for value in params.values())


def test_same_seed_gives_same_trials():
    first, second, other = (Search(CUBE, seed).run_trials(score_sphere, 30) for seed in (1, 1, 2))
    assert first.history == second.history != other.history


@pytest.mark.parametrize("scale", [1e-300, 1, 1e308])
def test_sampler_converges_at_any_scale(scale):
    search = Search(CUBE).run_trials(lambda params: scale * score_sphere(params), 40)
    assert search.best_score / scale > -1e-3


def test_long_search_refines_beyond_the_observation_limit():
    assert Search(CUBE).run_trials(score_sphere, 600).best_score > -1e-14


def test_sampler_finds_the_best_branch_of_a_conditional_space():
    parameters = {
        "kind": Categorical(["a", "b", "c"]),
        "rate": Float(1e-6, 1, log=True),
        "depth": Int(1, 20, when={"kind": ["b"]}),
    }

    def score_configuration(params):
        return -abs(math.log10(params["rate"]) + 2) - abs(params.get("depth", 0) - 14) / 10

    assert Search(parameters).run_trials(score_configuration, 60).best_score > -0.05


def test_sampler_avoids_a_failing_region():
    def score_or_fail(params):
        return -math.inf if params["x"] > 0.4 else score_sphere(params)

    searches = [Search(CUBE, seed).run_trials(score_or_fail, 60) for seed in range(3)]
    scores = [score for search in searches for _, score in search.history[20:]]
    assert scores.count(-math.inf) < 0.2 * len(scores)
    assert all(search.best_score > -1e-3 for search in searches)


def test_random_failures_do_not_prevent_convergence():
    generator = random.Random(0)

    def score_or_fail(params):
        return -math.inf if generator.random() < 0.3 else score_sphere(params)

    assert Search(CUBE).run_trials(score_or_fail, 80).best_score > -1e-3


@pytest.mark.parametrize("score", [-math.inf, 0.0])
def test_constant_scores_give_distinct_proposals(score):
    search = Search(CUBE).run_trials(lambda params: score, 30)
    assert len({params["x"] for params, _ in search.history}) > 15


def test_extreme_scores_and_ranges_give_valid_proposals():
    parameters = {
        "wide": Float(-1e308, 1e308),
        "log": Float(1e-300, 1e300, log=True),
        "integer": Int(-(2**63), 2**63 - 1),
        "constant": Float(2, 2),
        "step": Float(0, 1, step=0.1),
        "json": Categorical([True, 1, 1.0, [1], {"a": None}]),
    }
    generator = random.Random(0)
    scores = [1.7e308, -1.7e308, 5e-324, 0.0, 1.0, -math.inf]
    search = Search(parameters).run_trials(lambda params: generator.choice(scores), 150)
    assert all(map(math.isfinite, search.model_state))


def test_pending_trials_repel_proposals():
    def measure_spread(seed, reports_pending):
        search = Search(CUBE, seed).run_trials(score_sphere, 12)
        pending = []
        for _ in range(6):
            pending += search.request_proposals(1, pending if reports_pending else ())
        points = [list(params.values()) for params in pending]
        return statistics.median(math.dist(*pair) for pair in combinations(points, 2))

    spreads = [sum(measure_spread(seed, flag) for seed in range(5)) for flag in (False, True)]
    assert spreads[1] > 1.5 * spreads[0]


def test_finite_space_is_exhausted_before_any_repeat():
    search = Search({"x": Int(0, 19), "y": Int(0, 19)}).run_trials(score_sphere, 600)
    configurations = [(params["x"], params["y"]) for params, _ in search.history]
    assert len(set(configurations[:400])) == 400
    assert statistics.mode(configurations[400:]) == (0, 0)
    assert len(set(configurations[400:])) > 20


def test_bulk_proposals_cover_a_finite_space():
    search = Search({"x": Int(0, 49), "y": Int(0, 39)}).run_trials(score_sphere, 20)
    fingerprints = set(map(search.space.get_fingerprint, search.request_proposals(1980)))
    assert len(fingerprints | search.tried) == 2000


def test_bulk_proposals_are_distinct_and_better_than_uniform():
    search = Search(CUBE).run_trials(score_sphere, 30)
    proposals = search.request_proposals(3000, [search.space.sample(seed) for seed in range(2000)])
    assert len({tuple(params.values()) for params in proposals}) == 3000
    assert statistics.median(map(score_sphere, proposals)) > -0.1


@pytest.mark.parametrize("parameters", [{}, {"x": Int(3, 3)}])
def test_space_with_one_configuration_repeats_it(parameters):
    search = Search(parameters).run_trials(score_sphere, 10)
    assert len({repr(params) for params, _ in search.history}) == 1


def test_largest_spaces_are_supported():
    parameters = {f"x{index}": Float(0, 1) for index in range(190)}
    parameters |= {f"c{index}": Categorical(list(range(1000))) for index in range(10)}
    search = Search(parameters).run_trials(lambda params: params["x0"], 30)
    assert search.best_score == 1


def test_sampler_improves_on_the_centre_of_200_parameters():
    search = Search({f"x{index}": Float(0, 1) for index in range(200)})
    search.run_trials(score_sphere, 250)
    assert search.best_score > 0.8 * search.history[0][1]


def test_most_trials_succeed_when_the_optimum_is_inside_a_failing_region():
    def score_or_fail(params):
        return -math.inf if params["x"] > 0.2 else score_sphere(params)

    searches = [Search(CUBE, seed).run_trials(score_or_fail, 100) for seed in range(3)]
    scores = [score for search in searches for _, score in search.history[50:]]
    assert scores.count(-math.inf) < 0.5 * len(scores)
    assert all(search.best_score > -0.011 for search in searches)
