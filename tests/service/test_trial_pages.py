"""The size of a page of trials depends only on the trials in it."""

import asyncio
import json

from qomax.v1 import qomax_pb2 as pb
from tests.service.replicas import create_study, open_trials, start_replica

LARGE_METADATA = json.dumps({"text": "é" * 125_000}, ensure_ascii=False)


async def list_page_numbers(replica, **fields):
    pages = []
    request = pb.ListTrialsRequest(study="s", **fields)
    while not pages or request.page_token:
        response = await replica.ListTrials(request)
        pages.append([int(record.id.partition("-")[0]) for record in response.trials])
        request.page_token = response.next_page_token
    return pages


def test_only_pages_with_large_records_shrink(db, monkeypatch):
    monkeypatch.setattr("qomax_server.store.trials.MAX_PAGE_TRIALS", 1000)

    async def run_scenario():
        async with start_replica(db, run_maintenance=False) as replica:
            await create_study(replica, "s")
            trials = await open_trials(replica, "s", count=2500)
            results = [pb.Result(trial_id=trial.id, reward=1) for trial in trials]
            for result in results[:12]:
                result.metadata_json = LARGE_METADATA
            for result in (results[20], results[2400]):
                result.failure = "error"
                result.expected = True
            await replica.Report(pb.ReportRequest(study="s", results=results))

            pages = await list_page_numbers(replica)
            assert list(map(len, pages)) == [9, 1000, 1000, 491]
            assert [number for page in pages for number in page] == list(range(2500))
            pages = await list_page_numbers(replica, state=pb.TRIAL_STATE_COMPLETED)
            assert list(map(len, pages)) == [9, 1000, 1000, 489]
            assert await list_page_numbers(replica, state=pb.TRIAL_STATE_FAILED) == [[20, 2400]]

    asyncio.run(run_scenario())
