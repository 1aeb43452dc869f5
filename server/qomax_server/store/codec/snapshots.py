"""The stored form of a policy state, with a version and a checksum."""

import zlib
from collections.abc import Sequence

from msgspec import DecodeError, Raw, Struct, msgpack

from qomax_server.policies import POLICIES
from qomax_server.policies.scores import TopScores
from qomax_server.samplers.arm_sampler import SamplerState
from qomax_server.store.codec.blobs import encode_blob
from qomax_server.study.arm import Arm
from qomax_server.study.journal import PolicyState
from qomax_server.study.trial_queue import TrialQueue

SNAPSHOT_VERSION = 2
"""Increment this when the fields of a policy or a sampler change. Other versions are rebuilt."""


class _StoredSnapshot(Struct):
    version: int
    study_id: int
    epoch: int
    sequence: int
    state: Raw
    """A `_StoredPolicyState` of that version."""


class _StoredPolicyState(Struct):
    policy: Raw
    top_scores: list[TopScores]
    samplers: dict[int, SamplerState]
    trial_queue: TrialQueue


class Snapshot(Struct, frozen=True):
    """The policy state of a study after the commit `sequence`."""

    study_id: int
    epoch: int
    sequence: int
    encoded_state: bytes


def encode_policy_state(state: PolicyState) -> bytes:
    samplers = {arm: sampler.state for arm, sampler in state.samplers.items()}
    policy = Raw(encode_blob(state.policy))
    return encode_blob(_StoredPolicyState(policy, state.top_scores, samplers, state.trial_queue))


def decode_policy_state(blob: bytes, policy_name: str, arms: Sequence[Arm] = ()) -> PolicyState:
    stored = msgpack.decode(blob, type=_StoredPolicyState)
    policy = msgpack.decode(stored.policy, type=POLICIES[policy_name].policy_type)
    samplers = {arm: arms[arm].create_sampler() for arm in stored.samplers}
    for arm, sampler_state in stored.samplers.items():
        samplers[arm].state = sampler_state
    return PolicyState(policy, stored.top_scores, samplers, stored.trial_queue)


def encode_snapshot(snapshot: Snapshot) -> bytes:
    """Return a CRC-32 checksum followed by the body."""
    body = encode_blob(
        _StoredSnapshot(
            version=SNAPSHOT_VERSION,
            study_id=snapshot.study_id,
            epoch=snapshot.epoch,
            sequence=snapshot.sequence,
            state=Raw(snapshot.encoded_state),
        )
    )
    return _compute_checksum(body) + body


def decode_snapshot(blob: object) -> Snapshot | None:
    """Return None for another `SNAPSHOT_VERSION`. Raise `DecodeError` if `blob` is corrupt."""
    if not isinstance(blob, bytes) or blob[:4] != _compute_checksum(blob[4:]):
        raise DecodeError("checksum mismatch")
    stored = msgpack.decode(blob[4:], type=_StoredSnapshot)
    if stored.version != SNAPSHOT_VERSION:
        return None
    return Snapshot(stored.study_id, stored.epoch, stored.sequence, bytes(stored.state))


def _compute_checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(4)
