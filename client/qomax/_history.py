"""Read a study's history as protobuf pages, for callers that need no `Record` objects."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from qomax._sync import run_sync
from qomax.study import Study
from qomax.v1 import qomax_pb2 as pb


def prefetch_pages(study: Study) -> Iterator[pb.ListTrialsResponse]:
    """Yield every page. A thread fetches the next one while the caller processes the current."""

    def fetch_page(page_token: str) -> pb.ListTrialsResponse:
        request = pb.ListTrialsRequest(study=study.name, page_token=page_token)
        page: pb.ListTrialsResponse = run_sync(study._connection.call_method("ListTrials", request))
        return page

    executor = ThreadPoolExecutor(1, thread_name_prefix="qomax-pages")
    try:
        page = fetch_page("")
        while page.next_page_token:
            next_page = executor.submit(fetch_page, page.next_page_token)
            yield page
            page = next_page.result()
        yield page
    finally:
        executor.shutdown(wait=False)  # A call that is being retried ends when the client closes.
