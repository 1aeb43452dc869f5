"""Run the command for one trial, and convert its exit code and output to an outcome."""

import math
import os
import re
import signal
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import qomax
from qomax_server.runner.command import build_arguments, build_environment, build_placeholder_values
from qomax_server.runner.credentials import RedactingWriter, Redactor, find_secrets
from qomax_server.runner.json_result import attach_json_fields
from qomax_server.runner.number_formats import RewardParseError
from qomax_server.runner.output_directory import create_trial_directory, get_trial_directory
from qomax_server.runner.output_parser import OutputTail, RewardParser
from qomax_server.runner.process import OutputSink, run_process
from qomax_server.runner.process_reaper import ProcessReaper
from qomax_server.runner.signals import STOP_SIGNALS, SignalMonitor

_MIN_SETTLE_SECONDS_AFTER_SIGNAL = 5
_SOLVER_EXIT_CODES = frozenset({10, 20, 30})
"""Satisfiable, unsatisfiable and optimal, by the convention of SAT and MaxSAT solvers."""
_STREAM_NAMES = frozendict(stdout="standard output", stderr="standard error")


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The options of `qomax run` that apply to each trial."""

    study_name: str
    command: Sequence[str]
    pattern: re.Pattern[str] | None
    reward_key: str
    reward_stream: Literal["stdout", "stderr"]
    success_exit_codes: Collection[int]
    output_directory: Path | None
    timeout_seconds: float | None
    on_timeout: Literal["fail", "report"]
    grace_seconds: float
    settle_seconds: float | None
    passed_variables: Sequence[str]


@dataclass(frozen=True)
class TrialFailure:
    """The outcome of a command that produced no finite reward."""

    reason: str
    is_timeout: bool = False


def run_trial(
    config: RunConfig,
    trial: qomax.Trial,
    worker_index: int,
    signal_monitor: SignalMonitor,
    reaper: ProcessReaper,
) -> float | TrialFailure | None:
    """Run the command for `trial`. Return its reward, a failure, or None after a stop signal.

    This also sets the duration, the cost and the metadata of `trial`.

    Raises:
        InvalidArgument: A placeholder cannot be substituted, or the command cannot start.
        OSError: The trial's output directory cannot be written.
    """
    output_directory = config.output_directory
    trial_directory = output_directory and get_trial_directory(output_directory, trial.id)
    placeholder_values = build_placeholder_values(
        config.study_name, trial, trial_directory, worker_index
    )
    arguments = build_arguments(config.command, placeholder_values)
    redactor = Redactor(find_secrets(os.environ))
    parser = RewardParser(
        config.pattern,
        reward_key=config.reward_key,
        stream_name=_STREAM_NAMES[config.reward_stream],
    )
    tail_by_stream = {stream: OutputTail() for stream in _STREAM_NAMES}
    start_time = time.monotonic()
    with ExitStack() as stack:
        if trial_directory:
            redacted_arguments = [redactor.redact_text(argument) for argument in arguments]
            create_trial_directory(trial_directory, config.study_name, trial, redacted_arguments)
            trial.metadata["output"] = str(trial_directory)

        def open_sinks(stream: str) -> list[OutputSink]:
            writers: list[Callable[[bytes], object]] = [tail_by_stream[stream].write]
            if trial_directory:
                # Append, so that a requeued trial keeps its earlier output.
                log_path = trial_directory / stream
                writers.append(stack.enter_context(log_path.open("ab", buffering=0)).write)
            log = stack.enter_context(closing(RedactingWriter(redactor, writers)))
            # The parser reads the unredacted output, because a reward can contain a numeric secret.
            return [parser, log] if stream == config.reward_stream else [log]

        exit_code = run_process(
            arguments,
            build_environment(placeholder_values, config.passed_variables),
            stdout_sinks=open_sinks("stdout"),
            stderr_sinks=open_sinks("stderr"),
            timeout_seconds=config.timeout_seconds or math.inf,
            grace_seconds=config.grace_seconds,
            signal_monitor=signal_monitor,
            reaper=reaper,
        )
    trial._measured_seconds = elapsed_seconds = time.monotonic() - start_time
    if signal_monitor.wait_for_signal(_compute_settle_seconds(config, exit_code, elapsed_seconds)):
        return None
    outcome = _determine_outcome(config, exit_code, _parse_output(parser, exit_code, redactor))
    if exit_code is None and config.on_timeout == "report":
        trial.metadata["timed_out"] = True
    elif exit_code and exit_code in config.success_exit_codes:
        trial.metadata["exit_code"] = exit_code
    attach_json_fields(trial, parser.json_fields, config.reward_key, redactor)
    if not isinstance(outcome, TrialFailure):
        return outcome
    lines_by_stream = {stream: tail.get_lines() for stream, tail in tail_by_stream.items()}
    cause = outcome.reason
    if config.pattern and not parser.reward_line:
        for stream, lines in lines_by_stream.items():
            if stream != config.reward_stream and any(map(config.pattern.search, lines)):
                cause += f"; to read {_STREAM_NAMES[stream]}, pass --reward-stream {stream}"
    output_lines = [
        f"{stream}: {line}" for stream, lines in lines_by_stream.items() for line in lines
    ]
    # Redact again: removing escape sequences can join the parts of a secret.
    reason = redactor.redact_text("\n".join([cause, *output_lines]))
    return TrialFailure(reason, outcome.is_timeout)


def _compute_settle_seconds(
    config: RunConfig, exit_code: int | None, elapsed_seconds: float
) -> float:
    """Return how long to wait for a stop signal before the outcome is reported.

    A scheduler may signal the command before this process. The command may then exit with any code.
    """
    settle_seconds = config.settle_seconds
    if settle_seconds is None:
        settle_seconds = min(2, max(0.05, elapsed_seconds / 20))
    # A shell exits with 128 plus the number of the signal that terminated its child.
    if exit_code is not None and (-exit_code in STOP_SIGNALS or exit_code - 128 in STOP_SIGNALS):
        return max(settle_seconds, _MIN_SETTLE_SECONDS_AFTER_SIGNAL)
    return settle_seconds


def _parse_output(
    parser: RewardParser, exit_code: int | None, redactor: Redactor
) -> float | TrialFailure:
    try:
        reward = parser.parse_reward(is_truncated=exit_code is None or exit_code < 0)
    except RewardParseError as error:
        # The message quotes a truncated line, in which a partial secret would not be recognized.
        if redactor.redact_text(parser.reward_line) != parser.reward_line:
            return TrialFailure("the reward line contains a credential and no valid reward")
        return TrialFailure(str(error))
    return reward if math.isfinite(reward) else TrialFailure(f"the reward was {reward}")


def _determine_outcome(
    config: RunConfig, exit_code: int | None, output: float | TrialFailure
) -> float | TrialFailure:
    """Return `output`, unless `exit_code` makes the trial a failure."""
    if exit_code is None:
        reason = f"timed out after {config.timeout_seconds:g} s"
        if config.on_timeout == "report":
            if not isinstance(output, TrialFailure):
                return output
            reason += f", and {output.reason}; only complete lines that were flushed count"
        return TrialFailure(reason, is_timeout=True)
    if exit_code < 0:
        signal_name = signal.strsignal(-exit_code)
        return TrialFailure(f"terminated by signal {-exit_code} ({signal_name})")
    if exit_code and exit_code not in config.success_exit_codes:
        is_solver_code = exit_code in _SOLVER_EXIT_CODES and not isinstance(output, TrialFailure)
        hint = "; if that means success, add it to --success-exit-codes" if is_solver_code else ""
        return TrialFailure(f"exit code {exit_code}{hint}")
    return output
