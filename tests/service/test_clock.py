"""Leases and durations when the database's clock is set forward or back."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from qomax.v1 import qomax_pb2 as pb
from qomax_server.service.clock import ClockMonitor, read_uptime
from qomax_server.store import sqlite, studies
from tests.compatibility.databases import execute_sql, get_store_kind
from tests.service.replicas import (
    create_study,
    open_trials,
    poll_until,
    start_replica,
    wait_for_state,
)

HOUR = 3600


@pytest.fixture
def set_clock_offset(db, monkeypatch):
    """Return a function that offsets the store's clock from the machine's."""
    if get_store_kind(db) == "sqlite":
        clock = SimpleNamespace(offset=0, time=lambda: time.time() + clock.offset)
        monkeypatch.setattr(sqlite, "time", clock)
        return lambda seconds: setattr(clock, "offset", seconds)
    execute_sql(
        db,
        f"""CREATE TABLE clock_offset AS SELECT 0 AS seconds;
            CREATE FUNCTION public.clock_timestamp() RETURNS timestamptz LANGUAGE sql AS
            'SELECT pg_catalog.clock_timestamp() + make_interval(secs => seconds)
             FROM clock_offset';
            ALTER DATABASE {db.rpartition("/")[2]} SET search_path = public, pg_catalog""",
    )
    return lambda seconds: execute_sql(db, f"UPDATE clock_offset SET seconds = {seconds}")


@pytest.mark.parametrize("step_seconds", [-HOUR, HOUR])
def test_clock_step_changes_no_lease_or_duration(db, set_clock_offset, step_seconds):
    async def run_scenario():
        async with start_replica(db) as replica:
            for name in ("idle", "active"):
                await create_study(replica, name)
            [late_trial] = await open_trials(replica, "active", lease_seconds=0.01)
            await wait_for_state(replica, "active", late_trial.id, pb.TRIAL_STATE_EXPIRED)
            start_time = time.monotonic()
            [short_trial] = await open_trials(replica, "idle", lease_seconds=0.6)
            [reported_trial, _] = await open_trials(replica, "active", count=2, lease_seconds=600)

            set_clock_offset(step_seconds)
            for trial in (reported_trial, late_trial):
                await replica.Report(pb.ReportRequest(study="active", trial_id=trial.id, reward=1))
            await wait_for_state(replica, "idle", short_trial.id, pb.TRIAL_STATE_EXPIRED)
            elapsed = time.monotonic() - start_time

            assert elapsed > 0.5
            page = await replica.ListTrials(pb.ListTrialsRequest(study="active"))
            late_record, reported_record, _ = page.trials
            assert late_record.finished >= late_record.started
            assert 0 <= reported_record.finished - reported_record.started < elapsed + 1
            [(deadline,)] = execute_sql(db, "SELECT max(deadline) FROM qomax_trials")
            assert deadline - step_seconds == pytest.approx(time.time() + 600, abs=elapsed + 1)

    asyncio.run(run_scenario())


@pytest.mark.parametrize("step_seconds", [-HOUR, HOUR])
def test_clock_step_does_not_change_max_seconds(db, set_clock_offset, step_seconds):
    async def run_scenario():
        async with start_replica(db) as replica:

            async def is_finished(name="short"):
                return (await replica.GetStudy(pb.GetStudyRequest(study=name))).study.finished

            for name, max_seconds in ("long", 600), ("short", 0.6):
                arms = [pb.Arm(name="a")]
                await replica.CreateStudy(
                    pb.CreateStudyRequest(study=name, arms=arms, max_seconds=max_seconds)
                )
                start_time = time.monotonic()
                [trial] = await open_trials(replica, name)
                await replica.Report(pb.ReportRequest(study=name, trial_id=trial.id, reward=1))

            set_clock_offset(step_seconds)
            await poll_until(is_finished)

            assert time.monotonic() - start_time > 0.5
            assert await open_trials(replica, "long")
            assert not await is_finished("long")
            [(finish_time,)] = execute_sql(db, "SELECT max(finish_time) FROM qomax_studies")
            assert finish_time - step_seconds == pytest.approx(time.time() + 600, abs=60)

    asyncio.run(run_scenario())


@pytest.mark.parametrize("step_seconds", [-HOUR, HOUR])
def test_several_replicas_shift_a_lease_once(db, set_clock_offset, step_seconds):
    async def run_scenario():
        async with start_replica(db, run_maintenance=False) as replica:
            await create_study(replica, "s")
            await open_trials(replica, "s", lease_seconds=600)
            [(deadline,)] = execute_sql(db, "SELECT deadline FROM qomax_trials")
            monitors = [ClockMonitor(), ClockMonitor()]
            for monitor in monitors:
                async with replica.store.open_reader() as connection:
                    request_uptime = read_uptime()
                    monitor.observe_time(await studies.read_clock(connection), request_uptime)

            set_clock_offset(step_seconds)
            for monitor in [*monitors, *monitors, ClockMonitor()]:
                async with replica.store.begin_transaction() as connection:
                    await monitor.lock_studies(connection, ["s"])

            [(new_deadline,)] = execute_sql(db, "SELECT deadline FROM qomax_trials")
            assert new_deadline - deadline == pytest.approx(step_seconds, abs=1)

    asyncio.run(run_scenario())


def test_lease_is_shifted_if_clock_was_set_back_while_no_server_ran(db, set_clock_offset):
    async def is_shifted():
        [(deadline,)] = execute_sql(db, "SELECT deadline FROM qomax_trials")
        return 500 < deadline - (time.time() - HOUR) <= 600

    async def run_scenario():
        async with start_replica(db) as replica:
            await create_study(replica, "s")
            await open_trials(replica, "s", lease_seconds=600)
        set_clock_offset(-HOUR)
        async with start_replica(db):
            await poll_until(is_shifted)

    asyncio.run(run_scenario())
