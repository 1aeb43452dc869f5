"""Tests of the commands under an ASCII locale, and on a simulated Windows."""

import subprocess
import sys

from tests.servers import QOMAX

ASCII_LOCALE = frozendict(LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")

# Runs each line of standard input as a command, without the modules and names that Windows lacks.
WINDOWS_SCRIPT = """
import asyncio, os, selectors, signal, sys
sys.modules.update(dict.fromkeys(["uvloop", "fcntl", "termios", "resource", "pwd", "grp"]))
for name in "SIGHUP", "SIGKILL", "SIGQUIT", "SIGPIPE", "SIGALRM", "SIGUSR1", "SIGCHLD":
    delattr(signal, name)
del os.fork, os.killpg, os.getuid, os.setsid, selectors.PollSelector

from qomax_server.cli import main
for line in sys.stdin.read().splitlines():
    try:
        main(line.split())
    except SystemExit as exit:
        print("exit code", exit.code, flush=True)
"""


def test_ascii_locale_accepts_and_prints_any_text(shared_server, client, study_name):
    def run_cli(*args):
        env = shared_server.env | dict(ASCII_LOCALE)
        result = subprocess.run([*QOMAX, *args], env=env, capture_output=True, encoding="utf-8")
        assert result.returncode == 0, result.stderr
        return result.stdout

    study = client.create_study(f"{study_name}-é", ["café"], budget=1)
    stdout = run_cli("run", study.name, "--", "sh", "-c", 'test "$QOMAX_ARM" = café && echo 1')
    assert r"Best: 1.0 by caf\xe9" in stdout
    assert r"caf\xe9" in run_cli("status", study.name)
    assert ",café,completed," in run_cli("export", study.name, "-")


def test_windows_runs_client_commands_and_rejects_others(shared_server, study_name, tmp_path):
    (tmp_path / "results.csv").write_text("arm,reward\na,1\n")
    client_commands = [
        "--help",
        f"create {study_name} a --budget 5",
        f"import {study_name} results.csv",
        f"enqueue {study_name} a",
        f"next {study_name}",
        f"void {study_name} --worker other",
        f"update {study_name} --add b",
        f"status {study_name}",
        f"export {study_name} trials.csv",
        "list",
        f"delete {study_name}",
    ]
    unix_commands = ["serve", "run s -- true", "create s a --db x.db", "backup x", "copy --to x"]
    result = subprocess.run(
        [sys.executable, "-c", WINDOWS_SCRIPT],
        input="\n".join(client_commands + unix_commands),
        env=shared_server.env,
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=60,
    )
    exit_codes = [line[-1] for line in result.stdout.splitlines() if line.startswith("exit code")]
    assert exit_codes == ["0"] * len(client_commands) + ["1"] * len(unix_commands), result.stderr
    assert result.stderr.count("needs Unix") == len(unix_commands)
