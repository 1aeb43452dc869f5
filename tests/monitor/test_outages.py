"""Tests that the commands and the metrics show outages."""

import json

import pytest

from tests.monitor.workers import cause_outage


@pytest.mark.parametrize(
    ("scope", "scope_text"), [("study", "the study"), ("arm", "arm a"), ("host", "host broken")]
)
def test_outage_is_shown_until_recovery(shared_server, client, study_name, scope, scope_text):
    run_cli = shared_server.run_cli
    study = client.create_study(study_name, ["a", "b"], policy="round-robin")
    cause_outage(shared_server, study, scope, "disk full\n\x1b[2J")
    status = study.status()
    [outage] = status.outages

    stdout = run_cli("status", study_name).stdout
    assert f"(0 failed, {outage.failures} voided)" in stdout
    assert f"Outage of {scope_text} since" in stdout
    assert rf"{outage.failures} failures: disk full\n\x1b[2J" in stdout
    assert ("a (outage)" in stdout) == (scope == "arm")
    assert f"Outage of {scope_text}" in shared_server.http_get(f"/?find={study_name}")

    metrics = shared_server.get_metrics()
    for label in ("study", "arm", "host"):
        assert metrics["qomax_outages", label, study_name] == (label == scope)
    assert metrics.get(("qomax_arm_outage", "a", study_name), 0) == (scope == "arm")
    assert metrics["qomax_results", study_name] == status.completed
    for state in ("failed", "voided"):
        counts = [metrics["qomax_trials_total", arm, state, study_name] for arm in "ab"]
        assert sum(counts) == outage.failures
    assert not [key for key in metrics if "broken" in key]
    if scope != "study":
        return

    [outage_json] = json.loads(run_cli("status", study_name, "--json").stdout)["outages"]
    assert outage_json.pop("started").endswith("Z")
    assert outage_json == {
        "arm": None,
        "host": None,
        "failures": outage.failures,
        "reason": outage.reason,
    }
    [row] = [line for line in run_cli("list").stdout.splitlines() if study_name in line]
    assert "outage of the study" in row

    study.set_budget(status.spent + 1)
    study.next_arm().report(0.5)
    assert shared_server.get_metrics()["qomax_outages", "study", study_name] == 0
    lines = run_cli("watch", study_name).stdout.splitlines()
    assert [line.partition("trials: ")[2] for line in lines if "outage" in line] == [
        r"outage of the study: disk full\n\x1b[2J",
        "outage of the study ended",
    ]
