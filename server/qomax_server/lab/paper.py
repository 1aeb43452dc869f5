"""The eight benchmark problems of Baudry, Russac and Kaufmann (2022)."""

import math

from scipy.stats import expon, gennorm, lognorm, norm, pareto

from qomax_server.lab.distributions import Constant, Mixture
from qomax_server.lab.problems import Problem

_NORMAL_SIGMAS = (
    1.64, 2.29, 1.79, 2.67, 1.70, 1.36, 1.90, 2.19, 0.80, 0.12,
    1.65, 1.19, 1.88, 0.89, 3.35, 1.50, 2.22, 3.03, 1.08, 0.48,
)  # fmt: skip
_LOG_NORMAL_PARAMETERS = (1, 4), (1.5, 3), (2, 2), (3, 1), (3.5, 0.5)

_ARMS_BY_PROBLEM = {
    "paper-1": [pareto(shape) for shape in (2.1, 2.3, 1.3, 1.1, 1.9)],
    "paper-2": [pareto(shape) for shape in (2.5, 2.8, 4, 3, 1.4, 1.9)]
    + [pareto(1.4, scale=1.1 ** (1 / 1.4))],
    "paper-3": [expon(scale=mean) for mean in (2.1, 2.4, 1.9, 1.3, 1.1, 2.9, 1.5, 2.2, 2.6, 1.4)],
    "paper-4": [norm(1, sigma) for sigma in _NORMAL_SIGMAS],
    "paper-5": [pareto(shape) for shape in (5, 1.1, 2)],
    "paper-6": [pareto(1.5), pareto(3), Mixture([(0.8, Constant(0)), (0.2, pareto(1.1))])],
    "paper-7": [lognorm(sigma, scale=math.exp(mu)) for mu, sigma in _LOG_NORMAL_PARAMETERS],
    "paper-8": [gennorm(step / 5) for step in range(1, 9)],
}

PAPER_PROBLEMS = frozendict(
    {
        name: Problem(name, {str(number): arm for number, arm in enumerate(arms, start=1)})
        for name, arms in _ARMS_BY_PROBLEM.items()
    }
)
