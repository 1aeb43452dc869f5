"""Install the package outside the checkout, and run it. These tests need a package index."""

import json
import re
import shutil
import signal
import subprocess
import sys
import venv

import pytest

from tests.ports import reserve_port
from tests.servers import ROOT, Server, build_clean_env, wait_until

README_WORKER = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
DOCKERFILE = (ROOT / "Dockerfile").read_text()


def run_command(*command, cwd, env=None):
    """Run `command`, assert that it succeeds, and return its standard output."""
    # pip interprets PIP_NO_COMPILE=0 as "do not compile".
    env = (env or build_clean_env()) | {"PIP_NO_COMPILE": "0"}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def find_instructions(keyword):
    """Return the arguments of each Dockerfile instruction that matches `keyword`."""
    return re.findall(rf"^{keyword} (.*)", DOCKERFILE, re.MULTILINE)


@pytest.fixture
def source_directory(tmp_path):
    """Return a directory with the files that the Dockerfile's first stage copies."""
    directory = tmp_path / "source"
    directory.mkdir()
    for *names, _ in (line.split() for line in find_instructions("COPY") if "--from" not in line):
        for name in names:
            (ROOT / name).copy_into(directory)
    return directory


def run_readme_worker(python, directory, env):
    assert "Record(" in run_command(python, "-c", README_WORKER, cwd=directory, env=env)
    script = (
        "import sys, qomax; print(qomax.Client().get_study('tune').status().finished, *sys.modules)"
    )
    finished, *modules = run_command(python, "-c", script, cwd=directory, env=env).split()
    assert finished == "True"
    assert not {"numpy", "qomax_server"} & set(modules)


def test_server_works_after_install_from_wheel_or_git_url(
    source_directory, tmp_path, require_program
):
    git = require_program(shutil.which("git"), "git")
    identity = "-c", "user.name=test", "-c", "user.email=test@localhost"
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "all"]):
        run_command(git, *command, cwd=source_directory)
    pip = sys.executable, "-m", "pip"
    run_command(*pip, "wheel", "--no-deps", source_directory, cwd=tmp_path)
    venv.create(tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    qomax = tmp_path / "venv/bin/qomax"

    for package in (*tmp_path.glob("qomax-*.whl"), f"git+{source_directory.as_uri()}"):
        run_command(*pip, "--python", python, "install", package, cwd=tmp_path)
        assert list(tmp_path.glob("venv/lib/*/site-packages/qomax/py.typed"))
        with Server(tmp_path, db=":memory:", command=[qomax]) as server:
            run_readme_worker(python, tmp_path, server.env)
            assert "<svg" in server.http_get("/study?name=tune")
        simulate_result = subprocess.run([qomax, "simulate"], capture_output=True, text=True)
        assert "Install the lab extra" in simulate_result.stderr
        run_command(*pip, "--python", python, "uninstall", "--yes", "qomax", cwd=tmp_path)


def test_dockerfile_commands_install_and_start_server(source_directory, tmp_path):
    """Run the instructions without Docker, with temporary directories and free ports."""
    prefix = tmp_path / "opt"
    data_directory = tmp_path / "data"
    ports = (reserve_port(), reserve_port())
    data_directory.mkdir()

    def adapt_to_host(text):
        text = text.replace("/opt/qomax", str(prefix)).replace("/data", str(data_directory))
        for container_port, host_port in zip((50051, 9464), ports, strict=True):
            text = text.replace(f"0.0.0.0:{container_port}", f"127.0.0.1:{host_port}")
        return text.replace("$PATH", build_clean_env()["PATH"])

    install_command = adapt_to_host(find_instructions("RUN")[0]).replace(
        "python", sys.executable, 1
    )
    run_command("sh", "-c", install_command, cwd=source_directory)
    variables = dict(
        adapt_to_host(pair).split("=") for line in find_instructions("ENV") for pair in line.split()
    )
    env = build_clean_env(**variables, QOMAX_TOKEN="t", QOMAX_ADDRESS=f"127.0.0.1:{ports[0]}")
    start_command = [
        argument
        for line in find_instructions("(?:ENTRYPOINT|CMD)")
        for argument in json.loads(line)
    ]
    health_command = json.loads(find_instructions("HEALTHCHECK")[0].partition("CMD")[2])

    def is_healthy():
        return subprocess.run(health_command, cwd=data_directory, env=env).returncode == 0

    assert not is_healthy()
    with subprocess.Popen(start_command, cwd=data_directory, env=env) as server:
        try:
            wait_until(is_healthy)
            run_readme_worker("python", data_directory, env)
        finally:
            server.send_signal(signal.SIGTERM)
    assert server.returncode == 0
    assert (data_directory / "qomax.db").exists()
    run_command("python", "-c", "import qomax_server.store.postgres", cwd=data_directory, env=env)


def test_demo_prints_best_model(tmp_path):
    stdout = run_command(sys.executable, ROOT / "examples" / "demo.py", "10", cwd=tmp_path)
    assert re.search(r"The best model, with accuracy 0\.9\d+: \w+\(", stdout)
