"""Create trial directories, and keep only those of the best trials.

Several processes can share the output directory without a lock. Each removes a directory only if
its trial had a result before the best trials were fetched, and is not among them.
"""

import errno
import json
import logging
import os
import re
import shutil
import threading
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import qomax
from qomax_server.errors import InvalidArgument
from qomax_server.policies.scores import TOP_SCORE_COUNT

logger = logging.getLogger("qomax")

_INPUTS_FILE_NAME = "trial.json"
_TRIAL_ID_PATTERN = re.compile(r"\d+-\w+")


def get_trial_directory(output_directory: Path, trial_id: str) -> Path:
    return output_directory / quote(trial_id, safe="")


def create_trial_directory(
    directory: Path, study_name: str, trial: qomax.Trial, arguments: Sequence[str]
) -> None:
    """Create `directory`, and write the trial's inputs to `trial.json` in it."""
    directory.mkdir(parents=True, exist_ok=True)
    inputs = {
        "study": study_name,
        "arm": trial.arm,
        "seed": trial.seed,
        "params": trial.params,
        "command": arguments,
    }
    (directory / _INPUTS_FILE_NAME).write_text(json.dumps(inputs) + "\n")


class BestOutputKeeper:
    """Keeps the directories of a study's `keep_count` best trials, and a link to the best one."""

    def __init__(self, study: qomax.Study, output_directory: Path, keep_count: int) -> None:
        escaped_name = study.name.replace("%", "%25").replace("/", "%2F")
        # The name is UTF-8 in every locale, so that all runs use the same link.
        self.link_path = output_directory / os.fsdecode(f"best-{escaped_name}".encode())
        self._study = study
        self._output_directory = output_directory
        self._keep_count = keep_count
        self._lock = threading.Lock()
        self._finished_ids: set[str] = set()
        """The trials that have a result, and a directory that `qomax run` created."""

    def prune_all_trials(self) -> None:
        """Prune the directories that any run of the study created, including earlier runs.

        Raises:
            InvalidArgument: `link_path` is a file that `qomax run` did not create.
        """
        self._output_directory.mkdir(parents=True, exist_ok=True)
        self._read_link()
        unknown_ids = {
            path.name
            for path in self._output_directory.iterdir()
            if path.name not in self._finished_ids and self._is_study_output(path)
        }
        finished_ids = []
        for record in self._study.history() if unknown_ids else ():
            if record.id in unknown_ids:
                unknown_ids.remove(record.id)
                # Any other trial may still be running, or resume from a checkpoint.
                if record.state in ("completed", "failed", "voided"):
                    finished_ids.append(record.id)
                if not unknown_ids:
                    break
        self.prune_trials(finished_ids)

    def prune_trials(self, finished_ids: Sequence[str]) -> None:
        """Add trials with a stored result, update the link, and remove the other directories."""
        with self._lock:
            self._finished_ids.update(finished_ids)
            kept_ids = self._update_link()
            for trial_id in self._finished_ids.difference(kept_ids):
                self._remove_directory(trial_id)
            self._finished_ids.intersection_update(kept_ids)

    def format_summary(self) -> str:
        """Describe where the output of the best trial is."""
        if self.link_path.exists():
            return f"The output of the best trial is in {self.link_path}"
        return f"There is no {self.link_path}, because no directory here is the best trial's"

    def _update_link(self) -> list[str]:
        """Link to the study's best trial if it has a directory. Return the trials to keep."""
        # Another process may link a better trial first, so fetch again after each change.
        while True:
            best_id, kept_ids = self._fetch_best_ids()
            target = best_id if best_id in kept_ids else None
            if self._read_link() == target:
                return kept_ids
            if target is None:
                self.link_path.unlink(missing_ok=True)
            else:
                temporary_path = self._output_directory / f".{uuid.uuid4().hex}"
                temporary_path.symlink_to(target)
                temporary_path.replace(self.link_path)

    def _fetch_best_ids(self) -> tuple[str | None, list[str]]:
        """Return the study's best trial, and the best trials among those with a directory."""
        for count in (self._keep_count, TOP_SCORE_COUNT):
            best_ids = [record.id for record in self._study.list_best_trials(count)]
            # Imported trials, and those that ran on other machines, have no directory.
            kept_ids = list(filter(self._has_directory, best_ids))[: self._keep_count]
            if kept_ids == best_ids:
                break
        return next(iter(best_ids), None), kept_ids

    def _read_link(self) -> str | None:
        try:
            target = str(self.link_path.readlink())
        except FileNotFoundError:
            return None
        except OSError as error:
            if error.errno != errno.EINVAL:  # EINVAL means that the file is not a link.
                raise
            target = ""
        if not _TRIAL_ID_PATTERN.fullmatch(target):
            raise InvalidArgument(
                f"--keep-best: {self.link_path} exists, and is not a link to a trial; "
                "move it, or use another --output-dir"
            )
        return target

    def _has_directory(self, trial_id: str) -> bool:
        return get_trial_directory(self._output_directory, trial_id).is_dir()

    def _is_study_output(self, path: Path) -> bool:
        """Return whether `create_trial_directory` created `path` for a study with this name."""
        if _TRIAL_ID_PATTERN.fullmatch(path.name) and not path.is_symlink():
            with suppress(OSError, ValueError, AttributeError):
                inputs = json.loads((path / _INPUTS_FILE_NAME).read_bytes())
                return bool(inputs.get("study") == self._study.name)
        return False

    def _remove_directory(self, trial_id: str) -> None:
        try:
            shutil.rmtree(get_trial_directory(self._output_directory, trial_id))
        except FileNotFoundError:  # Another process removed it.
            pass
        except OSError as error:
            logger.warning("Cannot remove the output of trial %s: %s", trial_id, error)
