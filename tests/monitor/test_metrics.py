"""Tests of the /metrics endpoint."""

import re
import sys
from dataclasses import asdict

from tests.monitor.workers import complete_trials
from tests.servers import ROOT, Server

ESCAPED_NAME = 'a "b" \\n {é}'


def test_study_metrics_match_status_until_deletion_even_after_restart(server, run_program):
    with server.create_client() as client:
        study = client.create_study(ESCAPED_NAME, [ESCAPED_NAME, "plain"], direction="minimize")
        complete_trials(study, 200)
        study.next_arm().fail("error")
        study.next_arm(lease_seconds=3600)
        status = study.status()
        run_program("promtool", "check", "metrics", input=server.http_get("/metrics"))

    metrics = server.restart().get_metrics()
    assert metrics["qomax_rounds_total", ESCAPED_NAME] == status.rounds > 0
    assert metrics["qomax_leader_changes_total", ESCAPED_NAME] == status.leader_changes
    for name, arm in status.arms.items():
        assert metrics["qomax_best_reward", name, ESCAPED_NAME] == arm.best_reward
        assert metrics["qomax_arm_qomax", name, ESCAPED_NAME] == arm.qomax
        assert metrics["qomax_leader", name, ESCAPED_NAME] == (name == status.leader)
        assert metrics["qomax_open_trials", name, ESCAPED_NAME] == arm.open
        assert metrics["qomax_trials_total", name, "completed", ESCAPED_NAME] == arm.completed
        assert metrics["qomax_trials_total", name, "failed", ESCAPED_NAME] == arm.failed
        for outcome, count in asdict(arm.duels).items():
            assert metrics["qomax_duels_total", name, outcome, ESCAPED_NAME] == count

    with server.create_client() as client:
        client.delete_study(ESCAPED_NAME)
    assert not [key for key in server.get_metrics() if ESCAPED_NAME in key]


def test_limits_cost_and_finish_reason(shared_server, client, study_name, run_program):
    study = client.create_study(
        study_name,
        ["a", "b"],
        budget=10,
        target=99,
        max_seconds=3600,
        max_cost=4,
        max_trials_without_improvement=7,
    )

    def get_values(metric):
        samples = shared_server.get_metrics().items()
        return {k[1]: v for k, v in samples if k[0] == metric and k[-1] == study_name}

    first_trial = study.next_arm()
    first_trial.report(2, cost=1.5)
    assert not get_values("qomax_finish_reason")
    assert get_values("qomax_arm_cost_total") == {first_trial.arm: 1.5}
    study.next_arm().report(1, cost=3)
    assert get_values("qomax_finish_reason") == {"max_cost": 1}
    assert get_values("qomax_cost_total") == {study_name: 4.5}
    assert get_values("qomax_limit") == {
        "budget": 10,
        "target": 99,
        "max_seconds": 3600,
        "max_cost": 4,
        "max_trials_without_improvement": 7,
    }
    usage = get_values("qomax_limit_used")
    assert 0 < usage.pop("max_seconds") < 3600
    assert usage == {"budget": 2, "max_cost": 4.5, "max_trials_without_improvement": 1}
    assert not get_values("qomax_duels_total")  # Only qomax-sda has duels.
    run_program("promtool", "check", "metrics", input=shared_server.http_get("/metrics"))


def test_series_limit_favors_recently_updated_studies(tmp_path):
    script = """
from qomax_server.cli import main
from qomax_server.monitor import study_metrics
study_metrics.MAX_STUDY_COUNT = 3
study_metrics.MAX_ARM_COUNT = 5
main()
"""
    with Server(tmp_path, command=[sys.executable, "-c", script]) as server:
        with server.create_client() as client:
            studies = [client.create_study(name, ["a", "b"]) for name in "pqrs"]
            complete_trials(studies[0], 1)
        metrics = server.get_metrics()
    assert {key[-1] for key in metrics if key[0] == "qomax_leader"} == {"p", "s"}
    assert {key[-1] for key in metrics if key[0] == "qomax_study_finished"} == {"p", "s", "r"}
    assert metrics["qomax_omitted_studies",] == 2


def test_documentation_lists_every_metric_and_alert(shared_server):
    documentation = (ROOT / "docs/monitoring.md").read_text()
    metrics = re.findall(r"^# TYPE (qomax_\w+)", shared_server.http_get("/metrics"), re.MULTILINE)
    alerts = re.findall(r"alert: (\w+)", (ROOT / "deploy/prometheus/alerts.yml").read_text())
    assert set(re.findall(r"`(qomax_[a-z_]+|Qomax\w+)`", documentation)) == {*metrics, *alerts}
