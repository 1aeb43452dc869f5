"""The stored blobs. Databases contain every hexadecimal constant here: never change one."""

import copy
import math
from typing import get_args

import pytest
from msgspec import DecodeError, defstruct, inspect, msgpack
from msgspec.structs import replace

from qomax_server.policies import Duels, PolicyCounters, PolicyStats
from qomax_server.store import codec
from qomax_server.store.codec import snapshots
from qomax_server.store.journal import save_snapshot
from qomax_server.store.recovery import rebuild_study
from qomax_server.study import journal
from qomax_server.study.outages import FailureRun, HeldFailure, Outage, OutageState
from qomax_server.study.settings import Arm
from qomax_server.study.summary import ArmTotals, Summary
from tests.compatibility import snapshot_layout
from tests.compatibility.databases import load_fixture, run_with_store

SETTINGS_BLOB = bytes.fromhex(
    "89a461726d739292a161a87b2278223a20317d92a162a0a6706f6c696379a9716f6d61782d657463ae706f6c6963"
    "795f6f7074696f6e7381a171cb3fe0000000000000a9646972656374696f6ea86d696e696d697a65a66275646765"
    "741ea6746172676574cbbff8000000000000a47365656407aa66697273745f61726d7301ac66697273745f627564"
    "67657414"
)
SUMMARY_BLOB = bytes.fromhex(
    "8fa461726d73919e010203040506070809cb4025000000000000cb4027000000000000c30c0da6706f6c69637985"
    "a66c656164657200a574616c6c7983a6726f756e64730eae6c65616465725f6368616e6765730fa56475656c7391"
    "9410111213ad73746f7265645f76616c75657314ad7175657565645f76616c75657315a5716f6d617891cb403680"
    "0000000000ab6e6578745f6e756d62657217a46f70656e18a57370656e7419aa626573745f73636f7265cb403a80"
    "0000000000a7626573745f6964a632372d616263a66576656e74731cab66696e6973685f746f6c64c3a7696d706f"
    "72747391921d1ead696d706f7274735f626567756e1fae6c6f6e676573745f7265636f726420a87265766973696f"
    "6e21a565706f636822a57374616c65c2"
)
RECORD_BY_HEX = frozendict(
    {
        "91920192920102920304": journal.PullsStarted(allocations=[(1, 2), (3, 4)]),
        "9193020102": journal.PullsCancelled(arm=1, count=2),
        "9195030192020392cb4012000000000000cbfff000000000000092cb3fd0000000000000cb40180000000000"
        "00": journal.ScoresObserved(
            arm=1, trial_numbers=[2, 3], scores=[4.5, -math.inf], costs=[0.25, 6.0]
        ),
        "91920402": journal.ArmsAdded(count=2),
        "91930502c3": journal.PauseSet(arm=2, paused=True),
        "919206cd012c": journal.BudgetSet(budget=300),
        "919206c0": journal.BudgetSet(budget=None),
        "919307ce80000000ce80000005": journal.TrialsImported(start=2**31, stop=2**31 + 5),
        # Added in schema version 2.
        "91960301910291cb401200000000000091cb3fd000000000000091a27b7d": journal.ScoresObserved(
            arm=1, trial_numbers=[2], scores=[4.5], costs=[0.25], params=["{}"]
        ),
        "9193080191a77b2278223a327d": journal.ParamsAssigned(arm=1, params=['{"x":2}']),
        "919409019182a17802a179cb3fe000000000000091cb3ff8000000000000": journal.ProposalsQueued(
            arm=1, proposals=[{"x": 2, "y": 0.5}], model_state=[1.5]
        ),
        "91950a0102a77b2278223a337dc3": journal.ParamsAbandoned(
            arm=1, trial_number=2, params='{"x":3}', is_failure=True
        ),
        "91930b01a77b2278223a327d": journal.TrialEnqueued(arm=1, params='{"x":2}'),
        "91930c0102": journal.TrialDequeued(entry_id=1, trial_number=2),
        "91930d9201029103": journal.ArmsSuspended(suspended_arms=[1, 2], resumed_arms=[3]),
        "91920e01": journal.SpaceChanged(arm=1),
        "91920f01": journal.TrialRequeued(trial_number=1),
        "919212c2": journal.CostEnabled(is_enabled=False),
        "91921092920102920304": journal.FailuresDiscarded(failures=[(1, 2), (3, 4)]),
        "9194110102a77b2278223a337d": journal.FailureRetracted(
            arm=1, trial_number=2, params='{"x":3}'
        ),
    }
)
# The keys that schema version 2 adds or extends.
V2_SETTINGS_KEYS_BLOB = bytes.fromhex(
    "82a461726d739194a161a27b7da77b2278223a317d94a161a0a77b2279223a327dc0a773616d706c6572a672616e"
    "646f6d"
)
V2_SUMMARY_KEYS_BLOB = bytes.fromhex(
    "81a76f75746167657396919d01a168cb40040000000000000304a17205cb401a000000000000cb401e0000000000"
    "000809c391920a0b91970c0da169cb402d0000000000000fc3c281a16a94101112cb403380000000000081149415"
    "1617cb4038800000000000191a"
)
LIMIT_SETTINGS_KEYS_BLOB = bytes.fromhex(
    "84ab6d61785f7365636f6e6473cb3ff8000000000000a86d61785f636f7374cb4004000000000000be6d61785f74"
    "7269616c735f776974686f75745f696d70726f76656d656e7403ae696e697469616c5f6c696d69747382a6746172"
    "676574c0a86d61785f636f7374cb4012000000000000"
)
LIMIT_SUMMARY_KEYS_BLOB = bytes.fromhex(
    "8aa461726d7391dc0011010203040506070809cb4025000000000000cb4027000000000000c30c0d0ecb402f0000"
    "0000000010b066697273745f747269616c5f74696d65cb3ff8000000000000a9636f73745f75736564cb40040000"
    "00000000b36275646765745f757365645f61745f6265737403ad6c6174636865645f6c696d6974ab6d61785f7365"
    "636f6e6473af69735f636f73745f656e61626c6564c2ac6f6666657265645f61726d739104b173757370656e7369"
    "6f6e5f62795f61726d810592cb401a000000000000cb401e000000000000af6861735f68696464656e5f61726d73"
    "c3b073657474696e67735f76657273696f6e08"
)
ARM_TABLE_BLOB = bytes.fromhex(
    "84a776657273696f6e03a6746f74616c7392dc0011010203040506070809cb4025000000000000cb402700000000"
    "0000c30c0d0ecb402f00000000000010dc0011010203040506070809cb4025000000000000cb4027000000000000"
    "c30c0d0ecb402f00000000000010a56475656c739294010203049405060708a5716f6d617892cb40230000000000"
    "00cb4025000000000000"
)
ARM_CHANGE_KEYS_BLOB = bytes.fromhex(
    "85a461726d7390a6706f6c69637985a66c656164657200a574616c6c7983a6726f756e64730eae6c65616465725f"
    "6368616e6765730fa56475656c7390ad73746f7265645f76616c75657314ad7175657565645f76616c75657315a5"
    "716f6d617890b161726d5f7461626c655f76657273696f6e03ae6368616e6765645f746f74616c738101dc001100"
    "0203040506070809cb4025000000000000cb4027000000000000c30c0d0ecb402f00000000000010ad6368616e67"
    "65645f716f6d61788101cb4027000000000000"
)

STORED_SETTINGS = msgpack.decode(SETTINGS_BLOB)
STORED_SUMMARY = msgpack.decode(SUMMARY_BLOB)
del STORED_SUMMARY["revision"]  # The release wrote this key, and never read it.
SUMMARY_KEY_PATHS = [
    *STORED_SUMMARY,
    *(f"policy.{key}" for key in STORED_SUMMARY["policy"]),
    *(f"policy.tally.{key}" for key in STORED_SUMMARY["policy"]["tally"]),
]


def remove_additions(value, release_value):
    """Remove the map keys and trailing array items that `release_value` does not have."""
    if isinstance(value, dict) and isinstance(release_value, dict):
        return {key: remove_additions(value[key], item) for key, item in release_value.items()}
    if isinstance(value, list) and isinstance(release_value, list):
        return list(map(remove_additions, value, release_value, strict=False))
    return value


def assert_extends_release_blob(blob, release_value):
    value = remove_additions(msgpack.decode(blob), release_value)
    assert value == release_value
    assert msgpack.encode(value) == msgpack.encode(release_value)  # Distinguishes 1, 1.0 and True.


def test_settings_match_golden_bytes():
    expected_fields = {
        "arms": (Arm(name="a", params='{"x": 1}'), Arm(name="b")),
        "policy": "qomax-etc",
        "policy_options": {"q": 0.5},
        "direction": "minimize",
        "budget": 30,
        "target": -1.5,
        "seed": 7,
        "initial_arm_count": 1,
        "initial_budget": 20,
    }
    settings = codec.decode_settings(SETTINGS_BLOB)
    assert {name: getattr(settings, name) for name in expected_fields} == expected_fields
    assert_extends_release_blob(codec.encode_settings(settings), STORED_SETTINGS)


def test_summary_matches_golden_bytes():
    totals = ArmTotals(
        open=1,
        completed=2,
        failed=3,
        opened=4,
        released=5,
        expired=6,
        voided=7,
        voided_completed=8,
        voided_failed=9,
        seconds=10.5,
        best_score=11.5,
        paused=True,
        consecutive_expiry_count=12,
        next_number_at_expiry=13,
    )
    duels = Duels(won=16, tied=17, lost=18, forced=19)
    stats = PolicyStats(
        leader=0,
        counters=PolicyCounters(rounds=14, leader_changes=15, duels=[duels]),
        stored_value_count=20,
        queued_value_count=21,
        qomax=[22.5],
    )
    summary = Summary(
        arms=[totals],
        next_number=23,
        open_trial_count=24,
        budget_used=25,
        budget_used_at_best=25,
        best_score=26.5,
        best_trial_id="27-abc",
        event_count=28,
        finished_event_emitted=True,
        import_ranges=[(29, 30)],
        import_generation=31,
        max_text_length=32,
        epoch=34,
        is_stale=False,
    )
    assert codec.decode_summary(SUMMARY_BLOB) == (summary, stats)
    assert_extends_release_blob(codec.encode_summary(summary, stats), STORED_SUMMARY)


def test_version_2_settings_keys_match_golden_bytes():
    stored = STORED_SETTINGS | msgpack.decode(V2_SETTINGS_KEYS_BLOB)
    settings = codec.decode_settings(msgpack.encode(stored))
    assert settings.arms == (
        Arm(name="a", params="{}", space='{"x":1}', original=Arm(name="a", space='{"y":2}')),
    )
    assert settings.sampler == "random"
    assert_extends_release_blob(codec.encode_settings(settings), stored)
    # The default is not stored, so it is part of the format.
    assert codec.decode_settings(SETTINGS_BLOB).sampler == "gaussian-process"


def test_version_2_summary_keys_match_golden_bytes():
    stored = STORED_SUMMARY | msgpack.decode(V2_SUMMARY_KEYS_BLOB)
    summary, stats = codec.decode_summary(msgpack.encode(stored))
    assert summary.outage_state == OutageState(
        outages=[
            Outage(
                arm=1,
                host="h",
                started=2.5,
                first_failure_number=3,
                first_probe_number=4,
                reason="r",
                failure_count=5,
                last_failure_time=6.5,
                last_probe_time=7.5,
                last_probe_number=8,
                probe_count=9,
                has_failed_probe=True,
                sampled_failures=[(10, 11)],
            )
        ],
        held_failures=[
            HeldFailure(
                number=12,
                arm=13,
                host="i",
                seconds=14.5,
                position=15,
                awaits_arm_success=True,
                awaits_host_success=False,
            )
        ],
        run_by_host={"j": FailureRun(first_number=16, last_position=17, length=18, surprisal=19.5)},
        study_run_by_arm={
            20: FailureRun(first_number=21, last_position=22, length=23, surprisal=24.5)
        },
        success_count=25,
        min_study_run_length=26,
    )
    assert_extends_release_blob(codec.encode_summary(summary, stats), stored)


def test_limit_settings_keys_match_golden_bytes():
    stored = STORED_SETTINGS | msgpack.decode(LIMIT_SETTINGS_KEYS_BLOB)
    settings = codec.decode_settings(msgpack.encode(stored))
    assert settings == replace(
        codec.decode_settings(SETTINGS_BLOB),
        max_seconds=1.5,
        max_cost=2.5,
        max_trials_without_improvement=3,
        initial_limits={"target": None, "max_cost": 4.5},
    )
    assert_extends_release_blob(codec.encode_settings(settings), stored)


def test_limit_summary_keys_match_golden_bytes():
    stored = STORED_SUMMARY | msgpack.decode(LIMIT_SUMMARY_KEYS_BLOB)
    summary, stats = codec.decode_summary(msgpack.encode(stored))
    release_summary, _ = codec.decode_summary(SUMMARY_BLOB)
    assert summary == replace(
        release_summary,
        arms=[replace(release_summary.arms[0], open_probe_number=14, cost=15.5, cost_count=16)],
        first_trial_time=1.5,
        cost_used=2.5,
        budget_used_at_best=3,
        latched_limit="max_seconds",
        is_cost_enabled=False,
        offered_arms={4},
        suspension_by_arm={5: (6.5, 7.5)},
        has_hidden_arms=True,
        settings_version=8,
    )
    assert_extends_release_blob(codec.encode_summary(summary, stats), stored)


def test_arm_table_and_its_changes_match_golden_bytes():
    stored = STORED_SUMMARY | msgpack.decode(ARM_CHANGE_KEYS_BLOB)
    arm_table = codec.decode_arm_table(ARM_TABLE_BLOB)
    summary, stats = codec.decode_summary(msgpack.encode(stored), arm_table)
    assert [totals.open for totals in summary.arms] == [1, 0]
    assert summary.changed_arms == {1}
    assert stats.qomax == [9.5, 11.5]
    assert stats.counters.duels == [Duels(1, 2, 3, 4), Duels(5, 6, 7, 8)]
    assert_extends_release_blob(codec.encode_summary(summary, stats), stored)

    summary.arms[1].open = 1
    stats.qomax[1] = 10.5
    blob = codec.encode_arm_table(summary, stats)
    assert_extends_release_blob(blob, msgpack.decode(ARM_TABLE_BLOB))
    with pytest.raises(DecodeError, match="version 3 of the arm table is missing"):
        codec.decode_summary(msgpack.encode(stored), replace(arm_table, version=2))


def test_every_journal_record_type_has_golden_bytes():
    record_types = get_args(journal.JournalRecord.__value__)
    assert set(map(type, RECORD_BY_HEX.values())) == set(record_types)


@pytest.mark.parametrize(
    ("hex_text", "record"), RECORD_BY_HEX.items(), ids=map(repr, RECORD_BY_HEX.values())
)
def test_journal_record_matches_golden_bytes(hex_text, record):
    blob = bytes.fromhex(hex_text)
    assert codec.decode_records(blob) == [record]
    assert_extends_release_blob(codec.encode_records([record]), msgpack.decode(blob))


@pytest.mark.parametrize("key_path", SUMMARY_KEY_PATHS)
def test_missing_summary_key_raises_decode_error(key_path):
    *parent_keys, key = key_path.split(".")
    summary = parent = copy.deepcopy(STORED_SUMMARY)
    for parent_key in parent_keys:
        parent = parent[parent_key]
    del parent[key]
    with pytest.raises(DecodeError, match=f"missing required field `{key}`"):
        codec.decode_summary(msgpack.encode(summary))


@pytest.mark.parametrize("key", STORED_SETTINGS)
def test_missing_settings_key_raises_decode_error(key):
    settings = {name: value for name, value in STORED_SETTINGS.items() if name != key}
    with pytest.raises(DecodeError, match=f"missing required field `{key}`"):
        codec.decode_settings(msgpack.encode(settings))


@pytest.mark.parametrize("version_offset", [-1, 0, 1])
def test_only_snapshot_of_current_version_is_used(tmp_path, monkeypatch, caplog, version_offset):
    db = str(tmp_path / "qomax.db")
    load_fixture(db)

    async def check_rebuild(store):
        stored, study = await rebuild_study(store, "max-ucb")
        replayed_state = codec.encode_policy_state(study.policy_state)
        study.policy_state.top_scores[0].append((1e9, 0))  # No replay produces this score.
        marked_state = codec.encode_policy_state(study.policy_state)
        snapshot = codec.Snapshot(stored.id, stored.summary.epoch, stored.sequence, marked_state)
        with monkeypatch.context() as patch:
            patch.setattr(
                snapshots, "SNAPSHOT_VERSION", snapshots.SNAPSHOT_VERSION + version_offset
            )
            async with store.begin_transaction() as connection:
                await save_snapshot(connection, snapshot)

        _, study = await rebuild_study(store, "max-ucb")

        expected_state = replayed_state if version_offset else marked_state
        assert codec.encode_policy_state(study.policy_state) == expected_state

    run_with_store(db, check_rebuild)
    assert "damaged" not in caplog.text


def test_snapshot_layout_matches_snapshot_version():
    recorded = snapshot_layout.read_recorded_layouts()
    current = snapshot_layout.describe_layouts()
    snapshot_layout.check_version_increment(recorded, current)
    assert current == recorded, f"Record the new layouts with: {snapshot_layout.UPDATE_COMMAND}"


@pytest.mark.parametrize(
    "changed_fields",
    [
        [("total", int), ("scores", list[float])],
        [("count", float), ("scores", list[float])],
        [("count", int), ("scores", list[int])],
        [("scores", list[float]), ("count", int)],
        [("count", int)],
    ],
    ids=["name", "type", "item type", "order", "removal"],
)
def test_layout_check_detects_nested_change(changed_fields):
    def describe_policy(nested_fields, version):
        nested_type = defstruct("Nested", nested_fields, array_like=True)
        policy_type = defstruct("Policy", [("arms", dict[int, list[nested_type | None]])])
        layout = snapshot_layout.describe_type(inspect.type_info(policy_type))
        return {"snapshot_version": version, "layouts": {"policy": layout}}

    recorded = describe_policy([("count", int), ("scores", list[float])], version=5)
    with pytest.raises(AssertionError, match="Set SNAPSHOT_VERSION to 6"):
        snapshot_layout.check_version_increment(recorded, describe_policy(changed_fields, 5))
    snapshot_layout.check_version_increment(recorded, describe_policy(changed_fields, 6))
