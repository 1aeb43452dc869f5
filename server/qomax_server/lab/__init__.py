"""Compare policies on simulated or recorded rewards, using the server's policy code."""

from qomax_server.lab.distributions import Constant, Mixture
from qomax_server.lab.paper import PAPER_PROBLEMS
from qomax_server.lab.problems import Problem, read_problem
from qomax_server.lab.recordings import Recording, read_recording, read_rewards
from qomax_server.lab.replay import ReplayResult, replay
from qomax_server.lab.simulation import SimulationResult, simulate

__all__ = [
    "PAPER_PROBLEMS",
    "Constant",
    "Mixture",
    "Problem",
    "Recording",
    "ReplayResult",
    "SimulationResult",
    "read_problem",
    "read_recording",
    "read_rewards",
    "replay",
    "simulate",
]
