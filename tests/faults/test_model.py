"""Compare the commit loop on SQLite with a model, under random calls, retries and restarts."""

import asyncio
import json
import math
import tempfile
from collections import Counter, deque
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import AsyncMock, patch

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from qomax_server.errors import RequestError
from qomax_server.policies import POLICIES
from qomax_server.policies.scores import TOP_SCORE_COUNT
from qomax_server.service.commands import StudyWriter
from qomax_server.service.commit_loop import CommitLoop
from qomax_server.service.queries import StudyReader
from qomax_server.store import (
    StoreError,
    events,
    journal,
    open_store,
    pruning,
    recovery,
    sqlite,
    trials,
)
from qomax_server.store.codec import encode_policy_state
from qomax_server.store.recovery import rebuild_study
from qomax_server.study import commit_builder
from qomax_server.study.arm import Arm
from qomax_server.study.assignment import ReportAndAssign
from qomax_server.study.enqueuing import EnqueueTrial
from qomax_server.study.imports import ImportedTrial
from qomax_server.study.journal import ScoresObserved
from qomax_server.study.leases import ExpireLeases
from qomax_server.study.limits import MAX_TRIALS_PER_STUDY
from qomax_server.study.outages import MAX_PROBE_INTERVAL_SECONDS
from qomax_server.study.requests import TrialRequest, TrialResult
from qomax_server.study.settings import StudySpec
from qomax_server.study.stopping import OPTIONAL_LIMITS
from qomax_server.study.transaction import Command
from qomax_server.study.updates import UpdateStudy
from tests.faults.model import (
    DAY_SECONDS,
    RESULT_STATES,
    STUDY_SCOPE,
    OutageDecision,
    StudyModel,
    parse_number,
)

STUDY_NAME = "study"
WORKERS = "first:1", "second:1"
SPACES = (
    {"x": {"type": "int", "low": 0, "high": 2}},
    {"x": {"type": "float", "low": 0, "high": 1}},
    {"x": {"type": "float", "low": 0.5, "high": 3}},
    {"x": {"type": "int", "low": 1, "high": 9}, "y": {"type": "categorical", "choices": ["u", 7]}},
)

arm_names = st.sampled_from("abcd")
budgets = st.integers(1, 40) | st.sampled_from([200, 400])
workers = st.sampled_from(WORKERS)
spaces = st.sampled_from(SPACES)
lease_seconds = st.sampled_from([1.0, 10.0])
rewards = st.sampled_from([-1.0, 0.0, 1.0, 2.5, 7.0, math.nan])
request_ids = st.sampled_from(["", "", "", "r1", "r2", "r3"])
costs = st.sampled_from([None, 0.0, 0.5, 4.0])
limit_updates = st.sampled_from(
    [
        *(("target", value) for value in (None, -1.0, 7.0)),
        *(("max_cost", value) for value in (None, 3.0, 40.0)),
        *(("max_seconds", value) for value in (None, 1.75, 20.25)),
        *(("max_trials_without_improvement", value) for value in (None, 2, 20)),
    ]
)
keys = st.sampled_from(["k1", "k2"])
trial_requests = st.one_of(
    st.builds(TrialRequest, st.integers(1, 6), lease_seconds, workers, request_id=request_ids),
    st.builds(
        TrialRequest, lease_seconds=lease_seconds, worker=workers, request_id=request_ids, key=keys
    ),
)
has_trials = precondition(lambda self: self.model.trials)


def create_arm(name, space):
    return Arm(name, space=json.dumps(space) if space else "")


def add_cost(result, cost):
    result.cost = cost
    return result


def get_outage_scopes(arms, outages):
    """Return the scopes of outages or their events."""
    return [(None if item.arm is None else arms[item.arm].name, item.host) for item in outages]


class GetStudyState(Command, frozen=True):
    def apply(self, transaction):
        return transaction.study


class Replica:
    """A commit loop. Two on one store must replay each other's commits, as on PostgreSQL."""

    def __init__(self, store):
        self.commit_loop = CommitLoop(store, lambda seconds: None)
        self.writer = StudyWriter(store, self.commit_loop)
        self.reader = StudyReader(store, self.commit_loop)
        self.task = asyncio.create_task(self.commit_loop.run())


class StudyStateMachine(RuleBasedStateMachine):
    def __init__(self, coverage_counts):
        super().__init__()
        self.coverage_counts = coverage_counts
        self.stack = ExitStack()
        self.database_path = f"{self.stack.enter_context(tempfile.TemporaryDirectory())}/qomax.db"
        self.run_sync = self.stack.enter_context(asyncio.Runner()).run
        clock = SimpleNamespace(time=lambda: self.model.now)
        self.stack.enter_context(patch.object(sqlite, "time", clock))
        self.stack.enter_context(patch.object(commit_builder, "MIN_SNAPSHOT_INTERVAL", 5))
        self.stack.enter_context(patch.object(pruning, "MIN_PRUNED_SIZE", 0))
        self.stack.enter_context(patch.object(pruning, "_KEYS_PER_STEP", 2))
        self.stack.enter_context(patch.object(journal, "MAX_CATCH_UP_COMMITS", 8))
        self.model = None
        self.pending_calls = []
        self.past_calls = []
        self.outage_decisions = deque()
        self.record_outage_decisions(ReportAndAssign)
        self.record_outage_decisions(ExpireLeases)

    def record_outage_decisions(self, command_type):
        """Record them per command, because the store shows only the outcome of a group commit."""
        original_apply = command_type.apply

        def apply(command, transaction):
            arms = transaction.study.settings.arms
            state = transaction.study.summary.outage_state
            scopes_before = set(get_outage_scopes(arms, state.outages))
            offset = len(transaction._voided_numbers)
            ids_before = {trial.id for trial in transaction.trials.values()}
            result = original_apply(command, transaction)
            removed_ids = list(ids_before - {trial.id for trial in transaction.trials.values()})
            self.coverage_counts["withdrawal"] += bool(removed_ids)
            scopes_after = set(get_outage_scopes(arms, state.outages))
            self.outage_decisions.append(
                OutageDecision(
                    scopes_before,
                    scopes_after,
                    transaction._voided_numbers[offset:],
                    removed_ids,
                    [failure.number for failure in state.held_failures],
                )
            )
            for arm, host in scopes_after - scopes_before:
                kind = "arm" if arm else "study" if host is None else "host"
                self.coverage_counts["expiry" if command_type is ExpireLeases else kind] += 1
            return result

        self.stack.enter_context(patch.object(command_type, "apply", apply))

    @initialize(
        policy=st.sampled_from(["qomax-sda"] * 3 + sorted(POLICIES)),
        direction=st.sampled_from(["maximize", "minimize"]),
        budget=budgets,
        unlimited=st.booleans(),
        initial_spaces=st.just([{}, {}]) | st.lists(spaces | st.just({}), min_size=2, max_size=2),
        has_arm_table=st.booleans(),
        failing_scope=st.sampled_from([None, None, None, ("a", None), (None, "first")]),
    )
    def create_study(
        self, policy, direction, budget, unlimited, initial_spaces, has_arm_table, failing_scope
    ):
        if has_arm_table:
            self.stack.enter_context(patch.object(commit_builder, "MAX_INLINE_ARM_COUNT", 1))
        budget = 200 if failing_scope else budget
        budget = None if unlimited and policy == "qomax-sda" else budget
        self.sign = 1 if direction == "maximize" else -1
        self.model = StudyModel(dict(zip("ab", initial_spaces, strict=True)), budget, self.sign)
        self.run_sync(self.start_replicas())
        arms = [self.create_initial_arm(name) for name in self.model.arms]
        spec = StudySpec(
            arms=arms, policy=policy, sampler="random", direction=direction, budget=budget, seed=1
        )
        self.run_sync(self.writer.create_study(STUDY_NAME, spec))
        if failing_scope:  # These outages need many trials, and so are rare otherwise.
            self.fail_scope(failing_scope, 2, 4, is_expected=False, void_count=0)

    def teardown(self):
        with self.stack:
            if self.model:
                try:
                    self.compare_policies()
                    self.prefetch_and_withdraw("", 0, None, commit_now=True)
                    self.prune_study(day_count=1, delete_snapshot=True)
                    self.finish_study()
                    self.compare_policies()
                finally:
                    self.run_sync(self.stop_replicas())

    @rule(request=trial_requests, commit_now=st.booleans())
    def request_trials(self, request, commit_now):
        self.report_and_assign([], request, commit_now)

    @has_trials
    @rule(data=st.data(), request=st.none() | trial_requests, commit_now=st.booleans())
    def report_results(self, data, request, commit_now):
        ids = self.build_trial_id_strategy()
        results = st.one_of(
            st.builds(add_cost, st.builds(TrialResult.from_reward, ids, rewards), costs),
            st.builds(TrialResult.from_release, ids),
            st.builds(TrialResult.from_failure, ids, st.just("error"), is_expected=st.booleans()),
        )
        self.report_and_assign(
            data.draw(st.lists(results, min_size=1, max_size=3)), request, commit_now
        )

    @precondition(lambda self: self.model.count_trials("open"))
    @rule(data=st.data(), request=trial_requests, cost=costs)
    def report_open_trials(self, data, request, cost):
        """Report every open trial, so that policies advance beyond their initial phase."""
        ids = self.list_trial_ids("open")
        self.report_and_assign(
            [add_cost(TrialResult.from_reward(id_, data.draw(rewards)), cost) for id_ in ids],
            request,
            commit_now=True,
        )

    @rule(
        request_id=request_ids,
        kept_count=st.integers(0, 2),
        next_request=st.none() | trial_requests,
        commit_now=st.booleans(),
    )
    def prefetch_and_withdraw(self, request_id, kept_count, next_request, commit_now):
        request = TrialRequest(5, 10, WORKERS[0], request_id, is_prefetch=True)
        self.report_and_assign([], request, commit_now=True)
        keyed_ids = self.model.id_by_key.values()
        ids = [trial_id for trial_id in self.list_trial_ids("open") if trial_id not in keyed_ids]
        if results := list(map(TrialResult.from_withdrawal, ids[kept_count:])):
            self.report_and_assign(results, next_request, commit_now)

    @rule(update=limit_updates, commit_now=st.booleans())
    def update_limit(self, update, commit_now):
        command = UpdateStudy(new_limits=dict([update]))
        self.queue_call(
            lambda: self.writer.update_study(STUDY_NAME, command),
            lambda _: self.model.update_limit(*update),
            commit_now,
        )

    @rule(day_count=st.sampled_from([0, 0, 1, 30]), delete_snapshot=st.booleans())
    def prune_study(self, day_count, delete_snapshot):
        """With no snapshot, one replica reconstructs the study while the other has it cached."""
        self.advance_clock(day_count * DAY_SECONDS, expire_leases=False)
        self.model.forget_old_requests()

        async def run_steps():
            async for _ in pruning.prune_study(self.store, STUDY_NAME):
                pass

        self.run_sync(run_steps())
        if delete_snapshot:
            self.run_sync(self.execute_sql("DELETE FROM qomax_snapshots"))
            self.replicas[1].commit_loop.study_cache.clear()
            self.run_sync(self.replicas[1].commit_loop.refresh_summary(STUDY_NAME))

    @rule(
        scope=st.sampled_from([STUDY_SCOPE, STUDY_SCOPE, ("a", None), (None, "first")]),
        success_round_count=st.integers(0, 2),
        failure_round_count=st.integers(1, 4),
        is_expected=st.sampled_from([False, False, False, True]),
        void_count=st.integers(0, 2),
    )
    def fail_scope(self, scope, success_round_count, failure_round_count, is_expected, void_count):
        """Run both hosts, first without failures, and then with every trial of `scope` failing."""
        for round_index in range(success_round_count + failure_round_count):
            self.commit_pending_calls()
            self.model.now += 0.125
            failing_scopes = {scope} if round_index >= success_round_count else set()
            for worker in WORKERS:
                self.report_and_assign([], TrialRequest(6, 10, worker), commit_now=False)
            self.commit_pending_calls()
            for trial_id in self.list_trial_ids("open"):
                result = TrialResult.from_reward(trial_id, float(parse_number(trial_id) % 7))
                result.cost = 0.5
                if self.model.trials[trial_id].is_in_scope(failing_scopes):
                    result = TrialResult.from_failure(trial_id, "error", is_expected=is_expected)
                self.report_and_assign([result], None, commit_now=False)
        self.commit_pending_calls()
        if void_count:
            self.void_latest_failures(void_count)

    @rule(worker=workers, round_count=st.integers(2, 5))
    def expire_repeatedly(self, worker, round_count):
        for _ in range(round_count):
            self.report_and_assign([], TrialRequest(2, 1, worker), commit_now=True)
            self.advance_clock(1, expire_leases=True)

    @precondition(lambda self: self.model.count_trials("failed"))
    @rule(count=st.integers(1, 3))
    def void_latest_failures(self, count):
        """Void the failures that are the most likely to be held."""
        self.commit_pending_calls()
        if ids := self.list_trial_ids("failed")[-count:]:
            held_numbers = self.list_held_numbers()
            self.coverage_counts["held void"] += parse_number(ids[-1]) in held_numbers
            self.queue_void(ids, commit_now=True)

    @rule(
        arm=st.sampled_from("ab"), value=st.sampled_from([None, 0, 1, 2]), commit_now=st.booleans()
    )
    def enqueue_trial(self, arm, value, commit_now):
        command = EnqueueTrial(arm, json.dumps({} if value is None else {"x": value}))

        def check_result(is_new):
            assert is_new == self.model.enqueue_trial(arm, value)

        self.queue_call(
            lambda: self.writer.enqueue_trial(STUDY_NAME, command), check_result, commit_now
        )

    @rule(arm=st.sampled_from("ab"), space=spaces, commit_now=st.booleans())
    def update_search_space(self, arm, space, commit_now):
        command = UpdateStudy(update_spaces=[create_arm(arm, space)])
        self.queue_call(
            lambda: self.writer.update_study(STUDY_NAME, command),
            lambda _: self.model.get_space_history(arm).append(space),
            commit_now,
        )

    @has_trials
    @rule(data=st.data(), lease=lease_seconds, commit_now=st.booleans())
    def renew_leases(self, data, lease, commit_now):
        ids = data.draw(st.lists(self.build_trial_id_strategy(), min_size=1, max_size=3))

        def check_result(closed_ids):
            assert closed_ids == self.model.renew_leases(ids, lease)

        self.queue_call(
            lambda: self.writer.renew_leases(STUDY_NAME, ids, lease), check_result, commit_now
        )

    @has_trials
    @rule(data=st.data(), commit_now=st.booleans())
    def void_trials(self, data, commit_now):
        ids = data.draw(st.lists(self.build_trial_id_strategy(), min_size=1, max_size=2))
        self.queue_void(ids, commit_now)

    def queue_void(self, ids, commit_now):
        self.queue_call(
            lambda: self.writer.void_trials(STUDY_NAME, ids),
            lambda _: self.model.void_trials(ids),
            commit_now,
        )

    @rule(
        request_id=request_ids,
        add_arms=st.lists(arm_names, max_size=1),
        paused_by_arm=st.dictionaries(arm_names, st.booleans(), max_size=2),
        budget=st.none() | budgets,
        commit_now=st.booleans(),
    )
    def update_study(self, request_id, add_arms, paused_by_arm, budget, commit_now):
        pause_arms = [arm for arm, paused in paused_by_arm.items() if paused]
        resume_arms = [arm for arm, paused in paused_by_arm.items() if not paused]
        command = UpdateStudy(
            add_arms=[self.create_initial_arm(name) for name in add_arms],
            pause_arms=pause_arms,
            resume_arms=resume_arms,
            new_limits={"budget": budget} if budget else {},
            request_id=request_id,
        )
        self.queue_call(
            lambda: self.writer.update_study(STUDY_NAME, command),
            lambda _: self.model.update_study(
                request_id, add_arms, pause_arms, resume_arms, budget
            ),
            commit_now,
        )

    @precondition(lambda self: self.past_calls)
    @rule(data=st.data(), commit_now=st.booleans())
    def retry_call(self, data, commit_now):
        self.queue_call(
            *self.past_calls[-data.draw(st.integers(1, len(self.past_calls)))], commit_now
        )

    @rule(data=st.data(), is_aborted=st.booleans())
    def import_trials(self, data, is_aborted):
        self.commit_pending_calls()
        source_ids = st.sampled_from("uvwxyz") | self.build_trial_id_strategy()
        rows = data.draw(
            st.lists(st.tuples(source_ids, rewards, st.sampled_from("aabbc")), max_size=4)
        )
        records = [
            ImportedTrial(
                source_id, arm, reward if math.isfinite(reward) else None, params='{"x":1}'
            )
            for source_id, reward, arm in rows
        ]

        async def generate_chunks():
            for record in records:
                yield [record]
            if is_aborted:
                raise RequestError

        def check_result(job):
            added_trials = self.model.import_trials(records)
            assert len(job.trial_numbers) == len(added_trials)
            assert job.skipped_count == len(records) - len(added_trials)
            ids = [
                trial_id
                for trial_id in self.run_sync(self.read_history())
                if trial_id not in self.model.trials
            ]
            self.model.trials.update(zip(ids, added_trials, strict=True))
            if added_trials:
                self.model.refresh_best()

        if is_aborted:
            writer = self.writer
            with pytest.raises(RequestError):
                self.run_sync(writer.import_trials(STUDY_NAME, generate_chunks()))
            self.run_sync(writer.wait_for_cleanups())
        else:
            self.pending_calls.append(
                (lambda: self.writer.import_trials(STUDY_NAME, generate_chunks()), check_result)
            )
        self.commit_pending_calls()

    @rule(seconds=st.sampled_from([0.5, 1, 10]), expire_leases=st.booleans())
    def advance_clock(self, seconds, expire_leases):
        self.commit_pending_calls()
        self.model.now += seconds
        self.run_sync(self.replicas[0].commit_loop.refresh_summary(STUDY_NAME))
        if expire_leases:
            self.model.expire_leases()
            self.run_sync(self.expire_leases())
            self.model.apply_outage_decision(self.outage_decisions.popleft())
            self.commit_pending_calls()

    @rule()
    def abort_commit(self):
        """Abort a commit after its command has modified the in-memory study."""
        self.commit_pending_calls()
        trigger = "BEFORE INSERT ON qomax_changes BEGIN SELECT RAISE(ABORT, 'full'); END"
        self.run_sync(self.execute_sql(f"CREATE TRIGGER reject_commit {trigger}"))
        with pytest.raises(StoreError):
            self.run_sync(
                self.writer.update_study(STUDY_NAME, UpdateStudy(new_limits={"budget": 1000}))
            )
        self.run_sync(self.execute_sql("DROP TRIGGER reject_commit"))

    @rule()
    def switch_replica(self):
        self.commit_pending_calls()
        self.replicas.reverse()

    @rule(delete_snapshot=st.booleans())
    def restart_replicas(self, delete_snapshot):
        self.commit_pending_calls()
        if delete_snapshot:
            self.run_sync(self.execute_sql("DELETE FROM qomax_snapshots"))
        self.run_sync(self.stop_replicas())
        self.run_sync(self.start_replicas())

    @rule()
    def compare_policies(self):
        self.commit_pending_calls()
        model = self.model
        study = self.run_sync(self.replicas[0].commit_loop.submit(STUDY_NAME, GetStudyState()))
        live = study.policy_state
        stored, rebuilt = self.run_sync(rebuild_study(self.store, STUDY_NAME))
        assert encode_policy_state(live) == encode_policy_state(rebuilt.policy_state)
        assert stored.summary == study.summary
        if stored.sequence:
            assert stored.policy_stats == live.policy.get_stats()
        if stored.pruned_sequence:
            self.coverage_counts["pruned"] += 1
        else:
            with patch.object(journal, "find_snapshot", AsyncMock(return_value=None)):
                _, rebuilt = self.run_sync(rebuild_study(self.store, STUDY_NAME))
            assert encode_policy_state(live) == encode_policy_state(rebuilt.policy_state)
            self.run_sync(self.check_observations(stored))
        reconstructed = self.run_sync(recovery._reconstruct_study(self.store, stored)).policy_state
        assert reconstructed.top_scores == live.top_scores
        assert reconstructed.trial_queue.entries == live.trial_queue.entries
        assert reconstructed.policy.pull_counts == live.policy.pull_counts
        assert reconstructed.policy.pending_counts == live.policy.pending_counts
        held_counts = Counter(failure.arm for failure in stored.summary.outage_state.held_failures)
        assert live.policy.pending_counts == [
            model.count_trials("open", arm=arm) + held_counts[index]
            for index, arm in enumerate(model.arms)
        ]
        active_arms = {model.arms[arm] for arm in live.policy.active_arms}
        assert active_arms.isdisjoint(model.paused_arms)
        for arm in set(model.arms) - model.paused_arms - active_arms:
            assert (arm, None) in model.outage_scopes or model.get_space_history(arm)[-1]
        for arm, top_scores in zip(model.arms, live.top_scores, strict=True):
            assert [score for score, _ in top_scores] == sorted(self.list_scores(arm))[
                -TOP_SCORE_COUNT:
            ]

        self.run_sync(self.check_outage_events(stored))

    async def check_observations(self, stored):
        """Check that each result is either held or observed by the policy, exactly once."""
        async with self.store.open_reader() as db:
            commits = await journal.read_commits(db, stored.id, range(stored.sequence + 1))
        counts = Counter(failure.number for failure in stored.summary.outage_state.held_failures)
        for trial_id, trial in self.model.trials.items():
            assert trial.state == "failed" or parse_number(trial_id) not in counts
        for records in commits:
            for record in records:
                if type(record) is ScoresObserved:
                    counts.update(record.trial_numbers)
        for trial_id, trial in self.model.trials.items():
            count = counts.pop(parse_number(trial_id), 0)
            if trial.state == "voided" and not trial.is_voided_by_outage:
                assert count <= 1
            else:
                assert count == (trial.state in RESULT_STATES and not trial.is_imported)
        assert not counts

    async def check_outage_events(self, stored):
        """Check that the outage and recovery events of each scope alternate."""
        async with self.store.open_reader() as db:
            stored_events = await events.list_events(db, stored.id, after=0, limit=10**6)
        open_scopes = set()
        scopes = get_outage_scopes(stored.settings.arms, stored_events)
        for event, scope in zip(stored_events, scopes, strict=True):
            if event.kind in ("outage", "recovery"):
                assert (scope in open_scopes) == (event.kind == "recovery")
                open_scopes ^= {scope}
        assert open_scopes == self.model.outage_scopes

    def finish_study(self):
        """Check that a worker with no more failures gets trials, and reaches a limit."""
        model = self.model
        if model.paused_arms >= set(model.arms):
            return
        for name in list(model.limits):
            self.update_limit((name, None), commit_now=False)
        self.update_study("", [], {}, model.budget_used + 8, commit_now=True)
        self.update_limit(("max_cost", model.cost_used + 3), commit_now=True)
        while not model.is_finished:
            model.now += MAX_PROBE_INTERVAL_SECONDS + 1
            self.report_and_assign([], TrialRequest(8, 10, WORKERS[0]), commit_now=True)
            ids = self.list_trial_ids("open")
            assert ids, "the study has an unpaused arm and budget, but assigns no trial"
            results = [add_cost(TrialResult.from_reward(trial_id, 1.0), 0.5) for trial_id in ids]
            self.report_and_assign(results, None, commit_now=True)

    def create_initial_arm(self, name):
        return create_arm(name, self.model.get_space_history(name)[0])

    def list_trial_ids(self, state):
        return [trial_id for trial_id, trial in self.model.trials.items() if trial.state == state]

    def list_held_numbers(self):
        stored = self.run_sync(self.replicas[0].reader.get_status(STUDY_NAME)).stored
        return [failure.number for failure in stored.summary.outage_state.held_failures]

    @property
    def writer(self):
        return self.replicas[0].writer

    def build_trial_id_strategy(self):
        ids = list(self.model.trials)
        # Draw an offset, because the ids are random and Hypothesis must reproduce a run.
        return st.integers(1, len(ids)).map(lambda offset: ids[-offset]) if ids else st.nothing()

    def list_scores(self, arm=None):
        completed_trials = [
            trial for trial in self.model.trials.values() if trial.state == "completed"
        ]
        return [self.sign * trial.reward for trial in completed_trials if arm in (None, trial.arm)]

    def report_and_assign(self, results, request, commit_now):
        def check_result(assignment):
            reported_ids = self.model.report_results(results)
            self.model.apply_outage_decision(self.outage_decisions.popleft(), reported_ids)
            if request:
                assigned = [
                    (trial.id, assignment.arms[trial.arm].name, trial.params)
                    for trial in assignment.trials
                ]
                assert assigned == [
                    (trial_id, self.model.trials[trial_id].arm, self.model.trials[trial_id].params)
                    for trial_id in self.model.request_trials(request, assigned)
                ]
                self.coverage_counts["sampled"] += sum(bool(params) for *_, params in assigned)
                assert assignment.is_finished == (not assigned and self.model.is_finished)

        self.queue_call(
            lambda: self.writer.report_and_assign(STUDY_NAME, results, request),
            check_result,
            commit_now,
        )

    def queue_call(self, send_call, check_result, commit_now):
        """Queue a call. With `commit_now`, send all queued calls in one group commit."""
        self.pending_calls.append((send_call, check_result))
        self.past_calls.append((send_call, check_result))
        if commit_now:
            self.commit_pending_calls()

    def commit_pending_calls(self):
        calls = self.pending_calls
        self.pending_calls = []

        async def send_calls():
            return await asyncio.gather(
                *(send_call() for send_call, _ in calls), return_exceptions=True
            )

        for (_, check_result), outcome in zip(calls, self.run_sync(send_calls()), strict=True):
            if isinstance(outcome, RequestError):
                with pytest.raises(type(outcome)):
                    check_result(None)
            elif isinstance(outcome, Exception):
                raise outcome
            else:
                check_result(outcome)
        assert not self.outage_decisions
        self.model.check_new_params()
        self.compare_with_model()

    def compare_with_model(self):
        model = self.model
        assert self.run_sync(self.read_history()) == {
            trial_id: (
                trial.arm,
                trial.state,
                trial.reward,
                trial.deadline,
                trial.is_imported,
                trial.params,
                trial.cost,
            )
            for trial_id, trial in model.trials.items()
        }
        stored, best, _ = self.run_sync(self.replicas[0].reader.get_status(STUDY_NAME))
        summary = stored.summary
        assert summary.budget_used == model.budget_used
        assert summary.open_trial_count == model.count_trials("open")
        assert stored.settings.budget == model.budget
        scopes = get_outage_scopes(stored.settings.arms, summary.outage_state.outages)
        assert Counter(scopes) == Counter(model.outage_scopes)
        assert summary.cost_used == model.cost_used
        assert summary.first_trial_time == model.first_trial_time
        self.coverage_counts[summary.get_finish_reason(stored.settings)] += 1
        assert summary.finished_event_emitted == model.is_finished
        assert (best and self.sign * best.reward) == max(self.list_scores(), default=None)
        assert best is None or best.state == "completed"
        assert (best and best.id) == model.best_id
        for arm, totals in zip(model.arms, summary.arms, strict=True):
            assert totals.paused == (arm in model.paused_arms)
            assert totals.best_score == max(self.list_scores(arm), default=None)
            for state in ("open", *RESULT_STATES, "voided"):
                assert getattr(totals, state) == model.count_trials(state, arm=arm)

    async def read_history(self):
        row_by_id = {}
        cursor = None
        while True:
            page, arms, cursor = await self.replicas[0].reader.list_trials(STUDY_NAME, cursor, None)
            for trial in page:
                arm = arms[trial.arm].name
                row_by_id[trial.id] = (
                    arm,
                    trial.state,
                    trial.reward,
                    trial.deadline,
                    trial.number >= MAX_TRIALS_PER_STUDY,
                    trial.params,
                    trial.cost,
                )
            if cursor is None:
                return row_by_id

    async def expire_leases(self):
        async with self.store.open_reader() as db:
            numbers = (await trials.list_expired_leases(db, 10_000)).get(STUDY_NAME, [])
        await self.replicas[0].commit_loop.submit(
            STUDY_NAME, ExpireLeases(numbers, uptime_seconds=math.inf)
        )

    async def execute_sql(self, statement):
        async with self.store.begin_transaction() as db:
            await db.execute(statement)

    async def start_replicas(self):
        self.store = await open_store(self.database_path)
        self.replicas = [Replica(self.store), Replica(self.store)]

    async def stop_replicas(self):
        for replica in self.replicas:
            replica.task.cancel()
        await self.store.close()


def test_study_matches_model():
    coverage_counts = Counter()
    run_state_machine_as_test(
        lambda: StudyStateMachine(coverage_counts),
        settings=settings(
            max_examples=60,
            stateful_step_count=60,
            derandomize=True,
            phases=[Phase.generate],  # Shrinking a run takes minutes.
            report_multiple_bugs=False,
            deadline=None,
            suppress_health_check=[HealthCheck.too_slow],
        ),
    )

    outage_kinds = "study", "host", "arm", "expiry", "held void"
    for kind in *outage_kinds, *OPTIONAL_LIMITS, "sampled", "withdrawal", "pruned":
        assert coverage_counts[kind] >= 3, coverage_counts
