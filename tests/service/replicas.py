"""A server without its ports, in the test's process. It starts much faster than `Server`."""

import asyncio
from contextlib import asynccontextmanager

from qomax.v1 import qomax_pb2 as pb
from qomax_server.monitor.server_metrics import ServerMetrics
from qomax_server.service.clock import ClockMonitor
from qomax_server.service.commands import StudyWriter
from qomax_server.service.commit_loop import CommitLoop
from qomax_server.service.maintenance import MaintenanceLoop
from qomax_server.service.queries import StudyReader
from qomax_server.service.servicer import QoMaxServicer
from qomax_server.store import open_store


class Replica(QoMaxServicer):
    def __init__(self, store):
        clock_monitor = ClockMonitor()
        self.store = store
        self.health_changes = asyncio.Queue()
        self.commit_loop = CommitLoop(store, lambda _: None, clock_monitor)
        self.maintenance_loop = MaintenanceLoop(
            store, self.commit_loop, clock_monitor, ServerMetrics(), self.health_changes.put
        )
        super().__init__(StudyReader(store, self.commit_loop), StudyWriter(store, self.commit_loop))


@asynccontextmanager
async def start_replica(db, *, run_maintenance=True):
    replica = Replica(await open_store(db))
    tasks = [asyncio.create_task(replica.commit_loop.run())]
    if run_maintenance:
        tasks.append(asyncio.create_task(replica.maintenance_loop.run()))
    try:
        yield replica
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await replica.store.close()


async def create_study(replica, name, arms=("a",), params_json=""):
    arm_messages = [pb.Arm(name=arm, params_json=params_json) for arm in arms]
    await replica.CreateStudy(pb.CreateStudyRequest(study=name, arms=arm_messages))


async def open_trials(replica, name, **fields):
    return (await replica.NextArm(pb.NextArmRequest(study=name, **fields))).trials


async def wait_for_state(replica, name, trial_id, state):
    request = pb.ListTrialsRequest(study=name, start_trial_id=trial_id)

    async def has_state():
        return (await replica.ListTrials(request)).trials[0].state == state

    await poll_until(has_state)


async def poll_until(condition):
    async with asyncio.timeout(30):
        while True:
            if await condition():
                return
            await asyncio.sleep(0.02)
