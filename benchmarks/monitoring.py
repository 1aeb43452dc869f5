"""Time the status page and /metrics on a large server, and their effect on a worker's latency.

Exits with status 1 if the median page load or scrape takes 1 s or more, or if a call to another
study waits more than 100 ms during a page load.

Run from the repository root, with `chromium` on the PATH: python -m benchmarks.monitoring
"""

import random
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, wait
from functools import partial

import click
from playwright.sync_api import sync_playwright

import qomax
from benchmarks.load import check_thresholds, measure_seconds
from tests.servers import Server

ARMS = [f"arm-{index}" for index in range(10)]
PAGE_PATHS = frozendict(
    {
        "study page": "/study?name=large",
        "search space": "/study?name=space",
        "large metadata": "/study?name=metadata",
        "list": "/",
    }
)
PATHS = PAGE_PATHS | {"/metrics": "/metrics"}
METADATA_TRIAL_COUNT = 600
METADATA_LENGTH = 200_000
STALL_LIMIT_SECONDS = 0.1
REPEAT_COUNT = 5
RESPONSE_LIMIT_SECONDS = 1


def populate_study(study: qomax.Study, trial_count: int) -> None:
    rng = random.Random(0)
    while trial_count > 0:
        trials = study.next_arms(min(trial_count, 1000))
        study.report_many(
            {trial.id: rng.paretovariate(2 + ARMS.index(trial.arm)) for trial in trials}
        )
        trial_count -= len(trials)


def populate_space_study(client: qomax.Client, trial_count: int) -> None:
    space = {f"x{index}": qomax.Float(0, 1) for index in range(6)}
    study = client.create_study("space", dict.fromkeys(ARMS[:3], space), sampler="random", seed=0)
    while trial_count > 0:
        trials = study.next_arms(min(trial_count, 1000))
        study.report_many({t.id: 2 * t.params["x0"] + t.params["x1"] for t in trials})
        trial_count -= len(trials)


def populate_metadata_study(client: qomax.Client) -> None:
    study = client.create_study("metadata", ARMS, seed=0)
    for index in range(METADATA_TRIAL_COUNT):
        study.next_arm().report(index % 97, {"log": "x" * METADATA_LENGTH})


def measure_round_trips(address: str, seconds: float) -> list[float]:
    """Return the latency of each call of a worker that runs one trial at a time."""
    latencies = []
    with qomax.Client(address) as client:
        study = client.study("large")
        stop_time = time.perf_counter() + seconds
        while (start_time := time.perf_counter()) < stop_time:
            trial = study.next_arm()
            middle_time = time.perf_counter()
            trial.report(random.paretovariate(2 + ARMS.index(trial.arm)))
            latencies += [middle_time - start_time, time.perf_counter() - middle_time]
    return latencies


def measure_page_loads(server: Server) -> dict[str, float]:
    """Print the load times of each page, and return their medians."""
    medians = {}
    click.echo(f"\n{'in Chromium, after a restart':28} {'median':>9} {'slowest':>9}", nl=False)
    click.echo(f" {'then the failures':>20}")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page()

        def load_page(path: str) -> None:
            page.goto(f"http://{server.http}{path}")
            wait_until_loaded("section:not(#failures)")

        def wait_until_loaded(selector: str) -> None:
            page.wait_for_function(f"() => !document.querySelector('{selector} .pending')")

        for label, path in PAGE_PATHS.items():
            durations = []
            extra_durations = []
            for _ in range(REPEAT_COUNT):
                page.goto("about:blank")
                server.restart()  # Clear the chart cache.
                durations.append(measure_seconds(partial(load_page, path)))
                extra_durations.append(measure_seconds(partial(wait_until_loaded, "#failures")))
            medians[label] = statistics.median(durations)
            click.echo(
                f"{label:28} {format_ms(medians[label])} {format_ms(max(durations))} "
                f"{format_ms(statistics.median(extra_durations)):>20}"
            )
    return medians


def measure_fetches_under_load(server: Server, seconds: float) -> tuple[dict[str, float], float]:
    """Print fetch times and a concurrent worker's latency.

    Return the median fetch times, and the worker's longest wait during a fetch of a page.
    """
    medians = {}
    max_latency = 0.0
    click.echo(
        f"\n{'fetched every 2 s':18}{'fetch time':>19} {'latency of a concurrent worker':>41}"
    )
    click.echo(f"{'':17} {'median':>9} {'slowest':>9} {'calls/s':>11}", nl=False)
    click.echo(f" {'median':>9} {'99%':>9} {'slowest':>9}")
    with ProcessPoolExecutor(1) as pool:
        pool.submit(measure_round_trips, server.address, 1).result()
        for label, path in {"baseline": "/healthz", **PATHS}.items():
            future = pool.submit(measure_round_trips, server.address, seconds)
            fetch_durations = []
            while not wait([future], timeout=2).done:
                fetch_durations.append(measure_seconds(partial(server.http_get, path)))
            medians[label] = statistics.median(fetch_durations)
            latencies = future.result()
            if label in PAGE_PATHS:
                max_latency = max(max_latency, *latencies)
            percentiles = statistics.quantiles(latencies, n=100)
            click.echo(
                f"{label:17} {format_ms(medians[label])} {format_ms(max(fetch_durations))} "
                f"{len(latencies) / seconds:11,.0f} {format_ms(percentiles[49])} "
                f"{format_ms(percentiles[98])} {format_ms(max(latencies))}"
            )
    return medians, max_latency


def format_ms(seconds: float) -> str:
    return f"{seconds * 1000:6.1f} ms"


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option(
    "--trials",
    "trial_count",
    default=1_000_000,
    help="The size of the large study. The search space has a tenth.",
)
@click.option("--studies", "study_count", default=1000, help=f"Each study has {len(ARMS)} arms.")
@click.option("--seconds", default=11.0, help="How long the worker runs in each case.")
@click.option("--db", help="An empty database. By default, a temporary SQLite file.")
def main(trial_count: int, study_count: int, seconds: float, db: str | None) -> None:
    with tempfile.TemporaryDirectory() as directory, Server(directory, db=db) as server:
        with server.create_client() as client:
            large_study = client.create_study("large", ARMS, seed=0)
            large_study.next_arm().fail("The page finds this only by scanning every trial.")
            populate_study(large_study, trial_count)
            populate_space_study(client, trial_count // 10)
            populate_metadata_study(client)
            for name in ("large", "space", "metadata"):
                start_time = time.perf_counter()
                size = len(client.study(name).render_report().encode())
                duration = format_ms(time.perf_counter() - start_time)
                click.echo(f"The report of {name!r} has {size / 1e6:.1f} MB, and takes {duration}.")
            for index in range(3, study_count):
                populate_study(client.create_study(f"study-{index}", ARMS, seed=index), 50)
        scrape = server.http_get("/metrics")
        series_count = sum(not line.startswith("#") for line in scrape.splitlines())
        click.echo(f"A scrape has {series_count:,} series, in {len(scrape) / 1e6:.1f} MB.")
        medians = measure_page_loads(server)
        fetch_medians, max_latency = measure_fetches_under_load(server, seconds)
        medians["/metrics"] = fetch_medians["/metrics"]
    stall_message = f"a call waited {max_latency:.2f} s; the limit is {STALL_LIMIT_SECONDS} s"
    check_thresholds(
        [
            f"{label} takes {median:.2f} s; it must take under {RESPONSE_LIMIT_SECONDS} s"
            for label, median in medians.items()
            if median >= RESPONSE_LIMIT_SECONDS
        ]
        + [stall_message] * (max_latency > STALL_LIMIT_SECONDS)
    )


if __name__ == "__main__":
    main()
