"""Tests of `qomax simulate` and `qomax replay`."""

import json
import subprocess
import sys

import msgspec
import pytest
from click.testing import CliRunner

from qomax_server import lab
from qomax_server.cli.lab import run_replay, run_simulation
from qomax_server.lab import plots
from qomax_server.policies import POLICIES


def invoke_command(command, arguments):
    return CliRunner().invoke(command, arguments, catch_exceptions=False)


@pytest.fixture(autouse=True)
def _change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_simulate_json_matches_python_api():
    args = "--problem paper-5 --policy qomax-sda:q=0.9 --horizon 200 --runs 5 --workers 4 --seed 7"
    output = json.loads(invoke_command(run_simulation, f"{args} --json").stdout)
    results = lab.simulate(["paper-5"], ["qomax-sda:q=0.9"], [200], 5, workers=4, seed=7)
    assert output == msgspec.to_builtins(results)
    expected_keys = (
        "problem policy horizon runs best_arm_share best_arm_share_se lost_hits proxy_regret"
    )
    assert set(expected_keys.split()) <= set(output[0])


def test_simulate_compares_every_policy_by_default(tmp_path):
    (tmp_path / "own.toml").write_text("arms.'[low]'.reward = 1\narms.'[high]'.reward = 2")
    table = invoke_command(run_simulation, "--problem own.toml --horizon 10 --runs 2").stdout
    rows = {cells[0]: cells[1:] for line in table.splitlines() if (cells := line.split())}
    assert "own, best arm: [high]" in table
    assert set(POLICIES) <= set(rows)
    assert rows["round-robin"][:4] == ["10", "0.500", "±", "0.000"]


def test_replay_supports_custom_columns_and_minimize(tmp_path):
    (tmp_path / "losses.csv").write_text("Model;Loss\na;1.000\na;2.000\nb;7,5\nb;3.000\n")
    args = "losses.csv --arm-column model --reward-column loss --minimize --policy max-ucb"
    output = json.loads(
        invoke_command(run_replay, f"{args} --horizon 3 --runs 9 --json --plot r.svg").stdout
    )
    rewards = {"": {"a": [-1000, -2000], "b": [-7.5, -3000]}}
    assert output == msgspec.to_builtins(lab.replay(rewards, ["max-ucb"], [3], 9))
    assert "Replay regret" in (tmp_path / "r.svg").read_text()


def test_replay_lists_arms_and_budget(tmp_path):
    (tmp_path / "wide.csv").write_text("walk,tabu,time\n1,2,3\n1,,3\n")
    args = "wide.csv --wide walk,tabu --seconds-column time --cost time --horizon 10 --runs 1"
    table = invoke_command(run_replay, args).stdout
    assert "Arms (rows): tabu (1), walk (2)" in table
    assert "30 s per run" in table


@pytest.mark.parametrize("workers", [1, 4])
def test_simulate_uses_reported_costs(tmp_path, workers):
    arm = '{{ distribution = "expon", cost = {} }}'.format
    (tmp_path / "own.toml").write_text(f"arms.cheap = {arm(0.1)}\narms.expensive = {arm(1)}")
    args = f"--problem own.toml --horizon 50 --runs 20 --workers {workers} --json"
    policies = "--policy round-robin --policy tail-rank:cost=reported"
    even, by_cost = json.loads(invoke_command(run_simulation, f"{args} {policies}").stdout)
    assert (even["cost"], even["best_arm"]) == ("reported", "cheap")
    assert even["best_arm_share"] == pytest.approx(1 / 11, abs=0.01)
    assert by_cost["best_arm_share"] > 0.4


def test_plot_has_one_line_per_policy():
    results = lab.simulate(["paper-1", "paper-5"], ["max-ucb", "round-robin"], [60, 30], 2)
    subplots = plots.create_figure(results, ["proxy_regret", "best_arm_share"]).axes
    assert [len(subplot.lines) for subplot in subplots] == [2] * 4
    assert subplots[3].lines[1].get_xydata().tolist() == [[30, 1 / 3], [60, 1 / 3]]


@pytest.mark.parametrize(
    ("path", "message"), [("plot.doc", ".png"), ("no/plot.png", "directory no does not exist")]
)
def test_invalid_plot_path_is_rejected_before_simulation(path, message):
    result = invoke_command(run_simulation, f"--runs 1000000 --plot {path}")
    assert result.exit_code == 2
    assert message in result.stderr


def test_cli_imports_policies_lazily():
    script = "import sys; from qomax_server.cli import main; {**main.commands}; print(*sys.modules)"
    imported_modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"msgspec", "qomax_server.policies"} & set(imported_modules)


def test_missing_lab_extra_prints_install_command():
    script = (
        "import sys; sys.modules.update(numpy=None, scipy=None, matplotlib=None, joblib=None); "
        "from qomax_server.cli.lab import run_simulation; run_simulation()"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 1
    assert 'pip install ".[lab]"' in result.stderr
