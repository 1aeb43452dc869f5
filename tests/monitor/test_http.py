"""Tests of HTTP access control, malformed requests and edge cases of the study page."""

import json
import re
import sqlite3
import ssl
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPConnection, HTTPSConnection
from urllib.error import HTTPError
from urllib.parse import urlencode

import pytest
import trustme

import qomax
from qomax_server.monitor.page.views import STUDIES_PER_PAGE
from qomax_server.store import codec
from tests.monitor.workers import complete_trials
from tests.postgres import Postgres, find_postgres_directory
from tests.servers import Server, wait_until

PROTECTED_PATHS = ("/", "/study?name=s", "/trial?name=s&number=0", "/metrics")


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def server_with_db(request, tmp_path_factory):
    if request.param == "sqlite":
        yield request.getfixturevalue("shared_server")
        return
    db = request.getfixturevalue("postgres").create_database()
    with Server(tmp_path_factory.mktemp("server"), db=db) as server:
        yield server


def get_status_code(server, path, headers=frozendict(), *, method="GET", ssl_context=None):
    if ssl_context:
        connection = HTTPSConnection(server.http, context=ssl_context)
    else:
        connection = HTTPConnection(server.http)
    with closing(connection):
        connection.request(method, path, headers=headers)
        return connection.getresponse().status


def wait_for_charts(server, name):
    """Return the study page's HTML once its charts are rendered."""
    return wait_until(
        lambda: "Rendering…" not in (page := server.http_get(f"/study?name={name}")) and page
    )


def test_server_without_token_accepts_only_loopback_hosts(shared_server):
    for host in ("localhost:1", "127.0.0.1", "[::1]:1"):
        assert get_status_code(shared_server, "/", {"Host": host}) == 200
    for host in ("example.test", "localhost.example.test", "127.0.0.1.example.test"):
        assert {
            get_status_code(shared_server, path, {"Host": host}) for path in PROTECTED_PATHS
        } == {403}
        assert get_status_code(shared_server, "/healthz", {"Host": host}) == 200


def test_no_auth_accepts_any_host(tmp_path):
    with Server(tmp_path, "--no-auth") as server:
        assert get_status_code(server, "/", {"Host": "example.test"}) == 200


def test_token_is_required_except_for_health_check(tmp_path):
    with Server(tmp_path, token="valid-token") as server:
        with server.create_client() as client:
            client.create_study("s", ["a"]).next_arm()
        for headers in ({}, {"Accept": "text/html"}, {"Authorization": "Bearer valid-tok\xe9n"}):
            assert {get_status_code(server, path, headers) for path in PROTECTED_PATHS} == {401}
        headers = {"Authorization": "Bearer valid-token", "Host": "example.test"}
        assert {get_status_code(server, path, headers) for path in PROTECTED_PATHS} == {200}
        assert get_status_code(server, "/healthz") == 200


def test_client_certificate_is_required_except_for_health_check(tmp_path):
    trusted_ca = trustme.CA()
    ca_path = tmp_path / "ca.pem"
    pem_path = tmp_path / "server.pem"
    trusted_ca.cert_pem.write_to_path(ca_path)
    trusted_ca.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem_path)

    def create_client_context(issuer):
        context = ssl.create_default_context(cafile=ca_path)
        if issuer:
            issuer.issue_cert("viewer.test").configure_cert(context)
        return context

    options = ["--tls-cert", pem_path, "--tls-key", pem_path, "--tls-client-ca", ca_path]
    with Server(tmp_path, *options) as server:
        get_anonymous_status = partial(
            get_status_code, server, ssl_context=create_client_context(issuer=None)
        )
        get_trusted_status = partial(
            get_status_code, server, ssl_context=create_client_context(trusted_ca)
        )
        assert {get_anonymous_status(path) for path in PROTECTED_PATHS} == {403}
        assert get_anonymous_status("/healthz") == 200
        assert [get_trusted_status(path) for path in PROTECTED_PATHS] == [200, 404, 404, 200]
        with pytest.raises((ssl.SSLError, ConnectionError)):
            get_status_code(server, "/", ssl_context=create_client_context(trustme.CA()))


def test_malformed_requests_cause_no_server_error(shared_server):
    for query in ("page=0", "page=-1", "page=x", f"page={'9' * 5000}", "find=%ff%00%ed%a0%80"):
        assert get_status_code(shared_server, f"/?{query}") == 200
    for query in ("", "name=missing", "name=%00", "name=%ff%ed%a0%80", f"name={'x' * 2000}"):
        assert get_status_code(shared_server, f"/study?{query}") == 404
    with shared_server.create_client() as client:
        client.create_study("malformed", ["a"]).next_arm()
    for number in ("", "1", "-1", "x", "9" * 30):
        assert get_status_code(shared_server, f"/trial?name=malformed&number={number}") == 404
        assert get_status_code(shared_server, f"/study?name=malformed&arm={number}") == 200
    assert get_status_code(shared_server, "/", method="POST") == 405


def test_store_outage_returns_503_for_pages_and_200_for_metrics(tmp_path, require_program):
    require_program(find_postgres_directory(), "PostgreSQL")
    with Postgres() as postgres, Server(tmp_path, db=postgres.get_url()) as server:
        postgres.stop()
        with ThreadPoolExecutor() as pool:
            status_codes = pool.map(partial(get_status_code, server), PROTECTED_PATHS)
            wait_until(lambda: server.get_metrics()["qomax_store_errors_total",])
        assert list(status_codes) == [503, 503, 503, 200]


def test_study_list_is_paginated(shared_server, client, study_name):
    names = {
        client.create_study(f"{study_name}-{index}", ["a"]).name
        for index in range(STUDIES_PER_PAGE + 3)
    }
    pages = [shared_server.http_get(f"/?find={study_name}&page={number}") for number in (1, 2)]
    names_by_page = [re.findall(r'study\?name=([^"]+)', page) for page in pages]
    assert list(map(len, names_by_page)) == [STUDIES_PER_PAGE, 3]
    assert {*names_by_page[0], *names_by_page[1]} == names


@pytest.mark.parametrize(
    "rewards",
    [(0, 0), (-sys.float_info.max, sys.float_info.max), (5e-324, 1e308), (1, 1 + 2**-52)],
    ids=str,
)
def test_charts_render_extreme_rewards(shared_server, client, study_name, rewards):
    study = client.create_study(study_name, ["a", "b"], policy="round-robin")
    for reward in rewards:
        study.next_arm().report(reward)
    page = wait_for_charts(shared_server, study_name)
    assert page.count('class="chart"') == 3
    assert not re.search(r"\b(nan|inf)\b", page.partition("</main>")[0], re.IGNORECASE)


def test_page_renders_with_only_failures_or_only_imports(shared_server, client, study_name):
    study = client.create_study(study_name, ["a", "b"])
    study.next_arm().fail("error")
    assert "No reward yet" in wait_for_charts(shared_server, study_name)

    complete_trials(study, 10)
    client.create_study(f"{study_name}-copy", ["a", "b"]).import_records(study.history())
    client.get_study(f"{study_name}-copy")
    page = wait_for_charts(shared_server, f"{study_name}-copy")
    assert "11 imported + 0" in page
    assert page.count('class="chart"') == 2  # The share chart excludes imported trials.


def test_share_chart_shows_allocation_by_period(shared_server, client, study_name):
    study = client.create_study(study_name, ["early", "late"])
    study.pause_arm("late")
    complete_trials(study, 400)
    study.update(pause_arms=["early"], resume_arms=["late"])
    complete_trials(study, 400)
    chart = wait_for_charts(shared_server, study_name).partition('id="share-chart"')[2]
    path_data = re.search(r'd="M([^"]+) V0 H0"><title>early</title>', chart)[1]
    y_coordinates = [float(coordinate) for coordinate in path_data.split()[1::2]]
    shares = [y / min(y_coordinates) for y in y_coordinates]  # The y axis points down, from 0.
    # There are 25 periods of 32 trials, and one more point at each end.
    assert shares == pytest.approx([1] * 13 + [0.5] + [0] * 13)


def test_best_chart_is_downsampled_and_keeps_last_event(shared_server, client, study_name):
    rewards = iter(range(1, 2001))
    complete_trials(client.create_study(study_name, ["a"]), 2000, lambda _: next(rewards))
    page = wait_for_charts(shared_server, study_name)
    marker_rewards = re.findall(r"<title>([\d.]+) by a, in trial", page)
    assert 10 < len(marker_rewards) < 100
    assert marker_rewards[-1] == "2000.0"


@pytest.mark.parametrize("direction", ["maximize", "minimize"])
def test_best_chart_has_the_history_without_a_voided_trial(server_with_db, direction):
    sign = 1 if direction == "maximize" else -1
    # The 100 best trials start at 4,500, so the earlier records are only in the trial table.
    score_by_number = {0: 1, 20: 1e9, 30: 2, 4200: 3, 4500: 50, 4550: 60}
    score_by_number = dict.fromkeys(range(4500, 4700), 40) | score_by_number
    with server_with_db.create_client() as client:
        study = client.create_study(direction, ["a"], direction=direction, policy="round-robin")
        trials = study.next_arms(4700)
        study.report_many({t.id: sign * score_by_number.get(n, 0) for n, t in enumerate(trials)})
        study.void([trials[20].id])
        study.next_arm().report(sign * 70)
    page = wait_for_charts(server_with_db, direction)
    markers = re.findall(r"<title>-?([\d.]+) by a, in trial (\d+)", page)
    records = [(int(number), float(score)) for score, number in markers]
    assert records == [(0, 1), (30, 2), (4200, 3), (4500, 50), (4550, 60), (4700, 70)]


def get_section(page, section_id):
    return page.partition(f'id="{section_id}"')[2].partition("</section>")[0]


def test_each_arm_keeps_its_latest_failure_and_open_trials_are_oldest_first(server_with_db):
    with server_with_db.create_client() as client:
        study = client.create_study("failures", ["crashing", "flaky"], policy="round-robin")
        for reason in ("first reason", "missing library"):
            study.next_arm(arms=["crashing"]).fail(reason)
        study.pause_arm("crashing")
        study.report_many({trial.id: 1 for trial in study.next_arms(5000)})
        for index in range(12):
            study.next_arm().fail(f"timeout {index}")
            complete_trials(study, 2)
        oldest_trial = study.next_arm(lease_seconds=7200)
        study.next_arms(100, lease_seconds=3600)
        page = wait_for_charts(server_with_db, "failures")
    pattern = r'<td class="numeric">(\d+)</td>\s*<td class="reason-cell"><div>([^<]+)'
    failures = re.findall(pattern, get_section(page, "failures"))
    assert failures == [("2", "missing library"), ("12", "timeout 11")]
    open_numbers = re.findall(r"#trial=(\d+)", get_section(page, "open"))
    assert open_numbers[0] == oldest_trial.id.partition("-")[0]


def test_charted_arms_with_the_same_color_are_told_apart(shared_server, client, study_name):
    study = client.create_study(study_name, list(map(str, range(37))), policy="round-robin")
    for arm in ("0", "36"):
        study.next_arm(arms=[arm]).report(1)
    chart = get_section(wait_for_charts(shared_server, study_name), "tail-chart")
    assert re.findall(r'class="line ([^"]+)"', chart) == ["arm-0 shade-0", "arm-0 shade-0 dashed"]


def test_running_studies_precede_idle_and_finished_ones(shared_server, client, study_name):
    complete_trials(client.create_study(f"{study_name}-a", ["x"], budget=1), 1)
    client.create_study(f"{study_name}-b", ["x"])
    for suffix in "cd":
        complete_trials(client.create_study(f"{study_name}-{suffix}", ["x"]), 1)
    page = shared_server.http_get(f"/?find={study_name}")
    assert re.findall(r'study\?name=[^"]+-(\w)"', page) == ["c", "d", "b", "a"]


def test_report_is_bounded_and_has_no_secret_or_network_code(tmp_path):
    with Server(tmp_path, token="valid-token") as server, server.create_client() as client:
        study = client.create_study("s", {"a": {"x": qomax.Float(0, 1)}}, sampler="random")
        for index, trial in enumerate(study.next_arms(60)):
            trial.report(-index, {"log": f"{'x' * 200_000}end-{index}", "odd": "\ud800"})
        report = study.render_report()
        assert "end-59" in server.http_get("/trial?name=s&number=59")
        assert len(wait_for_charts(server, "s")) < 200_000
    assert len(report) < 5_000_000
    rows = json.loads(re.search(r'id="trial-data"[^>]*>(.*?)</script>', report)[1])
    assert len(rows) == 60
    assert "end-0" in report
    assert [rows[0]["isTruncated"], rows[-1]["isTruncated"]] == [False, True]
    assert rows[-1]["params"]
    assert rows[-1]["seconds"] is not None
    for text in (
        "valid-token",
        server.address,
        server.db,
        "fetch(",
        "setTimeout",
        "http:",
        "https:",
    ):
        assert text not in report


def test_recreated_study_does_not_reuse_cached_charts(shared_server, client, study_name):
    complete_trials(client.create_study(study_name, ["old-arm"]), 5)
    assert "old-arm" in wait_for_charts(shared_server, study_name)
    client.delete_study(study_name)
    complete_trials(client.create_study(study_name, ["new-arm"]), 5)
    assert "old-arm" not in wait_for_charts(shared_server, study_name)


def execute_sql(server, statement, *parameters):
    with closing(sqlite3.connect(server.db)) as db, db:
        return db.execute(statement, parameters).fetchall()


@pytest.mark.parametrize("is_stale", [False, True])
def test_damaged_journal_shows_an_error(server, is_stale):
    with server.create_client() as client:
        complete_trials(client.create_study("s", ["a", "b"]), 10)
    server.kill()
    execute_sql(server, "DELETE FROM qomax_changes")
    [(encoded_summary,)] = execute_sql(server, "SELECT summary FROM qomax_studies")
    summary, stats = codec.decode_summary(encoded_summary)
    summary.is_stale = is_stale  # After a void, whose rebuild fails.
    statement = "UPDATE qomax_studies SET summary = ?, updated = updated - 60"
    execute_sql(server, statement, codec.encode_summary(summary, stats))
    page = wait_for_charts(server.start(), "s")
    assert "is damaged; restore a backup" in page
    assert page.count('class="chart"') == 2  # Only the tails need the journal.


def test_undecodable_study_shows_an_error(server):
    with server.create_client() as client:
        client.create_study("s", ["a"])
    server.kill()
    execute_sql(server, "UPDATE qomax_studies SET summary = x'c1'")
    with pytest.raises(HTTPError) as error_info:
        server.start().http_get("/study?name=s")
    with error_info.value as response:
        assert "are damaged" in response.read().decode()


def test_worker_command_passes_the_sampled_parameters(shared_server, client, study_name):
    client.create_study(study_name, {"a": {"x": qomax.Float(0, 1)}})
    page = shared_server.http_get(f"/study?{urlencode({'name': study_name})}")
    assert "-- ./solve {arm} {seed} {params}<" in page
