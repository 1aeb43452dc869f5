"""Tests of `qomax run --keep-best`, against a real server and file system."""

import shutil
import subprocess

import pytest

from qomax_server.errors import InvalidArgument
from qomax_server.policies.scores import TOP_SCORE_COUNT
from qomax_server.runner.output_directory import BestOutputKeeper, create_trial_directory
from tests.servers import QOMAX


@pytest.fixture
def study(client, study_name):
    return client.create_study(study_name, ["a"])


def start_trial(study, directory):
    trial = study.next_arm()
    create_trial_directory(directory / trial.id, study.name, trial, ["solve"])
    return trial


def finish_trial(study, directory, reward):
    trial = start_trial(study, directory)
    trial.report(reward)
    return trial.id


def list_names(directory):
    return {path.name for path in directory.iterdir()}


def test_concurrent_runs_keep_best_outputs(shared_server, client, study_name, tmp_path):
    study = client.create_study(study_name, ["a", "b"], direction="minimize", budget=60)
    command = [*QOMAX, "run", study_name, "--workers", "4", "--settle", "0", "--keep-best", "3"]
    script = "echo {seed} > $QOMAX_TRIAL_DIR/solution; sleep 0.05; cat $QOMAX_TRIAL_DIR/solution"
    command += ["--output-dir", tmp_path, "--", "sh", "-c", script]
    processes = [subprocess.Popen(command, env=shared_server.env) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]

    records = sorted(study.history(), key=lambda record: record.reward)
    assert list_names(tmp_path) == {f"best-{study_name}", *(record.id for record in records[:3])}
    assert int((tmp_path / f"best-{study_name}/solution").read_text()) == records[0].seed


def test_restart_removes_only_finished_trials_of_its_study(client, study, tmp_path):
    other_study = client.create_study(f"{study.name}-other", ["a"])
    best_id, worse_id, foreign_id, linked_id = (
        finish_trial(study, tmp_path, reward) for reward in (9, 1, 2, 3)
    )
    finish_trial(other_study, tmp_path, 0)
    failed_trial, released_trial, open_trial = (start_trial(study, tmp_path) for _ in range(3))
    failed_trial.fail()
    released_trial.release()
    shutil.copytree(tmp_path / worse_id, tmp_path / "1-copy")
    (tmp_path / foreign_id / "trial.json").unlink()
    (tmp_path / linked_id).rename(tmp_path / "moved")
    (tmp_path / linked_id).symlink_to("moved")
    (tmp_path / "inputs").mkdir()
    (tmp_path / "inputs/instance").write_text("data")
    (tmp_path / worse_id / "inputs").symlink_to("../inputs")
    initial_names = list_names(tmp_path)

    keeper = BestOutputKeeper(study, tmp_path, keep_count=1)
    keeper.prune_all_trials()
    expected_names = initial_names - {worse_id, failed_trial.id} | {keeper.link_path.name}
    assert list_names(tmp_path) == expected_names
    assert open_trial.id in expected_names
    assert keeper.link_path.resolve() == tmp_path / best_id
    assert (tmp_path / "inputs/instance").read_text() == "data"


def test_link_follows_void_and_never_names_another_trial(study, tmp_path):
    keeper = BestOutputKeeper(study, tmp_path, keep_count=2)
    trial_ids = [finish_trial(study, tmp_path, reward) for reward in (9, 8, 7)]
    keeper.prune_trials(trial_ids)
    study.void(trial_ids[:1])
    keeper.prune_trials([])
    assert keeper.link_path.resolve() == tmp_path / trial_ids[1]

    # The output of the next best trial is already removed.
    study.void(trial_ids[1:2])
    later_ids = [finish_trial(study, tmp_path, reward) for reward in (1, 2, 3)]
    keeper.prune_trials(later_ids)
    assert list_names(tmp_path) == set(later_ids[1:])
    assert "There is no" in keeper.format_summary()


def test_equal_rewards_keep_the_best_trial_of_the_status(study, tmp_path):
    keeper = BestOutputKeeper(study, tmp_path, keep_count=1)
    slow_trial = start_trial(study, tmp_path)
    keeper.prune_trials([finish_trial(study, tmp_path, 5)])
    study.report_many({trial.id: 5 for trial in study.next_arms(TOP_SCORE_COUNT)})
    slow_trial.report(5)
    keeper.prune_trials([slow_trial.id])
    assert study.status().best.id == slow_trial.id
    assert list_names(tmp_path) == {slow_trial.id, keeper.link_path.name}
    assert keeper.link_path.resolve().name == slow_trial.id


def test_better_trial_reported_during_pruning_is_kept_and_linked(study, tmp_path, monkeypatch):
    first_id = finish_trial(study, tmp_path, 1)
    late_trial = start_trial(study, tmp_path)
    list_best_trials = study.list_best_trials

    def report_after_listing(count):
        monkeypatch.undo()
        records = list_best_trials(count)
        late_trial.report(2)
        return records

    monkeypatch.setattr(study, "list_best_trials", report_after_listing)
    keeper = BestOutputKeeper(study, tmp_path, keep_count=1)
    keeper.prune_all_trials()
    assert keeper.link_path.resolve(strict=True) == tmp_path / late_trial.id
    assert not (tmp_path / first_id).exists()


def test_existing_file_is_not_replaced_by_link(client, study_name, tmp_path):
    study = client.create_study(f"../{study_name}", ["a"])
    finish_trial(study, tmp_path, 1)
    keeper = BestOutputKeeper(study, tmp_path, keep_count=1)
    assert keeper.link_path.parent == tmp_path
    keeper.link_path.write_text("notes")
    with pytest.raises(InvalidArgument, match="is not a link to a trial"):
        keeper.prune_all_trials()
    assert keeper.link_path.read_text() == "notes"
