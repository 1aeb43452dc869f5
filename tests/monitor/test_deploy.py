"""Tests of the files in deploy/, using the programs that read them."""

import json
import shutil
import subprocess
from contextlib import closing, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode

import yaml

from tests.monitor.workers import complete_trials, run_workers
from tests.ports import reserve_port
from tests.servers import ROOT, Server, build_clean_env, wait_until

DEPLOY_DIRECTORY = ROOT / "deploy"
PROMETHEUS_CONFIG_PATH = DEPLOY_DIRECTORY / "prometheus/prometheus.yml"
ALERTS_PATH = DEPLOY_DIRECTORY / "prometheus/alerts.yml"
ALERT_TESTS_PATH = Path(__file__).with_name("alerts_test.yml")
SECRETS = frozendict(QOMAX_TOKEN="t", POSTGRES_PASSWORD="p", GRAFANA_PASSWORD="g")


def read_yaml(path):
    return yaml.safe_load(path.read_text())


def read_rule_names(rule_type):
    groups = read_yaml(ALERTS_PATH)["groups"]
    return {rule[rule_type] for group in groups for rule in group["rules"] if rule_type in rule}


def read_dashboard_queries(study_name):
    """Return the queries by panel title and `refId`, with the Grafana variables substituted."""
    dashboard = json.loads((DEPLOY_DIRECTORY / "grafana/dashboards/qomax.json").read_text())
    queries = {
        (panel["title"], target["refId"]): target["expr"]
        for panel in dashboard["panels"]
        for target in panel.get("targets", [])
    }
    for variable in dashboard["templating"]["list"]:
        if variable["type"] == "query":
            metric, label = variable["query"].removeprefix("label_values(")[:-1].split(", ")
            queries[variable["label"], ""] = f'{metric}{{{label}="$study"}}'
    return {
        key: query.replace("$study", study_name).replace("$__rate_interval", "1m")
        for key, query in queries.items()
    }


@contextmanager
def run_prometheus(executable, directory, replicas):
    """Run Prometheus with the config in deploy/ and 1 s intervals, and yield a query function."""
    config = read_yaml(PROMETHEUS_CONFIG_PATH)
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    [job] = config["scrape_configs"]
    job["static_configs"] = [{"targets": [replica.http for replica in replicas]}]
    job["authorization"]["credentials_file"] = "token"
    (directory / "token").write_text(replicas[0].token)
    (directory / "prometheus.yml").write_text(yaml.safe_dump(config))
    shutil.copy(ALERTS_PATH, directory)
    address = f"127.0.0.1:{reserve_port()}"

    def run_query(query):
        assert process.poll() is None
        with suppress(ConnectionRefusedError), closing(HTTPConnection(address)) as connection:
            connection.request("GET", f"/api/v1/query?{urlencode({'query': query})}")
            if (response := connection.getresponse()).status != 503:  # 503 during startup.
                assert response.status == 200, response.read()
                values = [row["value"][1] for row in json.load(response)["data"]["result"]]
                return [float(value) for value in values if value != "NaN"]
        return []

    command = [
        executable,
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        "--log.level=warn",
        f"--web.listen-address={address}",
    ]
    with subprocess.Popen(command, cwd=directory) as process:
        try:
            yield run_query
        finally:
            process.kill()


def test_dashboard_queries_return_data_and_deduplicate_replicas(
    require_program, tmp_path, postgres
):
    executable = require_program(shutil.which("prometheus"), "prometheus")
    db = postgres.create_database()
    first_replica = Server(tmp_path, db=db, token="valid-token")
    second_replica = Server(tmp_path, db=db, token="valid-token")
    queries = read_dashboard_queries("tune")
    with (
        run_prometheus(executable, tmp_path, [first_replica, second_replica]) as run_query,
        first_replica,
        second_replica,
        first_replica.create_client() as first_client,
        second_replica.create_client() as second_client,
    ):

        def wait_for_value(query, expected_value):
            wait_until(lambda: run_query(query) == [expected_value])

        study = first_client.create_study("tune", ["a", "b", "c"], budget=10**6)
        study.next_arm().report(0.5, cost=2.5)
        complete_trials(study, 100)
        study.next_arms(2)
        with run_workers(study, second_client.study("tune")):
            for key, query in queries.items():
                if key[0] not in ("Alerts", "Finish reason"):
                    print("Waiting for", key)
                    wait_until(partial(run_query, query))
            for rule_name in read_rule_names("record"):
                wait_until(partial(run_query, rule_name))

        status = study.status()
        current_replica_query = (
            f"count(sum by (instance) (qomax_trials_total{{state='completed'}}) == {status.spent})"
        )
        wait_until(
            lambda: (
                run_query(current_replica_query) == run_query(queries["Replicas up", "A"]) == [2]
            )
        )
        expected_by_title = {
            "Results": status.spent,
            "Open trials": 2,
            "Rounds": status.rounds,
            "Leader changes": status.leader_changes,
            "Leader": 1,
            "Cost by arm": 2.5,
            "Progress towards limits": status.spent / 10**6,
        }
        for title, expected_value in expected_by_title.items():
            wait_for_value(queries[title, "A"], expected_value)

        study.set_budget(status.spent)
        wait_for_value(queries["Finish reason", "A"], 1)

        second_replica.kill()
        wait_for_value(queries["Replicas up", "A"], 1)
        wait_until(partial(run_query, queries["Alerts", "A"]))
        alert_query = f"ALERTS{{alertname='QomaxServerDown', instance='{second_replica.http}'}}"
        wait_until(partial(run_query, alert_query))
        wait_for_value(queries["Results", "A"], status.spent)


def test_every_alert_fires_in_a_promtool_test(run_program):
    run_program("promtool", "check", "config", "--syntax-only", PROMETHEUS_CONFIG_PATH)
    run_program("promtool", "check", "rules", "--lint-fatal", ALERTS_PATH)
    run_program("promtool", "test", "rules", ALERT_TESTS_PATH)
    tests = read_yaml(ALERT_TESTS_PATH)["tests"]
    cases = [case for test in tests for case in test["alert_rule_test"]]
    fired_alerts = {case["alertname"] for case in cases if case.get("exp_alerts")}
    assert fired_alerts == read_rule_names("alert")


def test_compose_file_is_valid_and_consistent_with_prometheus_config(run_program):
    command = ["docker-compose", "--env-file", "/dev/null", "config", "--format", "json"]
    run_compose_config = partial(run_program, *command, cwd=DEPLOY_DIRECTORY)
    services = json.loads(run_compose_config(env=build_clean_env(**SECRETS)))["services"]
    assert services.keys() == {"qomax", "postgres", "prometheus", "grafana"}
    for service in services.values():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        bind_mounts = [volume for volume in service.get("volumes", []) if volume["type"] == "bind"]
        assert all(Path(volume["source"]).is_dir() for volume in bind_mounts)

    [job] = read_yaml(PROMETHEUS_CONFIG_PATH)["scrape_configs"]
    [secret] = services["prometheus"]["secrets"]
    assert job["authorization"]["credentials_file"] == f"/run/secrets/{secret['source']}"

    for missing_variable in SECRETS:
        env = build_clean_env(**SECRETS | {missing_variable: ""})
        assert missing_variable in run_compose_config(env=env, expected_exit_code=1)
