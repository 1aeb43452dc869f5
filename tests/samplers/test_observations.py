"""The bounded observation set and the proposal schedule."""

import math
import random

import msgspec

from qomax_server.samplers.observations import (
    BEST_COUNT,
    MAX_OBSERVATION_COUNT,
    RECENT_COUNT,
    Observations,
)
from qomax_server.samplers.schedule import MAX_PROPOSAL_COUNT, get_proposal_count


def test_eviction_keeps_best_recent_and_historical_results():
    generator = random.Random(0)
    scores = [generator.random() if index % 5 else -math.inf for index in range(10_000)]
    observations = Observations()
    for index, score in enumerate(scores):
        observations.add({"x": index}, score)
        assert len(observations.retained) <= MAX_OBSERVATION_COUNT
    numbers = [entry.number for entry in observations.retained]
    assert observations.total_count == 10_000
    assert numbers[-RECENT_COUNT:] == list(range(10_000 - RECENT_COUNT, 10_000))
    assert set(sorted(scores)[-BEST_COUNT:]) <= {entry.score for entry in observations.retained}
    assert sum(entry.number < 5000 and entry.score < 0.9 for entry in observations.retained) > 10


def test_observations_survive_serialization():
    observations = Observations()
    observations.add({"x": [1, True]}, -math.inf)
    observations.add({"x": 0.5}, 1e308)
    encoded = msgspec.msgpack.encode(observations)
    assert msgspec.msgpack.decode(encoded, type=Observations) == observations


def test_copy_is_unaffected_by_later_results():
    observations = Observations()
    snapshot = observations.copy()
    observations.add({"x": 1}, 1.0)
    assert snapshot == Observations()


def test_proposal_count_grows_from_one_to_its_limit():
    counts = [get_proposal_count(count) for count in range(5000)]
    assert counts == sorted(counts)
    assert (counts[0], counts[-1]) == (1, MAX_PROPOSAL_COUNT)
