"""Start real server processes, and call them from tests."""

import os
import signal
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import grpc
from prometheus_client.parser import text_string_to_metric_families

import qomax
from qomax.v1.qomax_pb2_grpc import QoMaxServiceStub
from tests.ports import reserve_port

ROOT = Path(__file__).parent.parent
QOMAX = [sys.executable, "-m", "qomax_server"]

_proxyless_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def build_clean_env(**extra):
    return {key: value for key, value in os.environ.items() if not key.startswith("QOMAX_")} | extra


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was false for {seconds} s"
        time.sleep(0.02)
    return value


class Server:
    """`qomax serve` on dedicated ports. It can be stopped and restarted."""

    def __init__(self, directory, *options, db=None, token="", command=QOMAX, env=frozendict()):
        self.address = f"127.0.0.1:{reserve_port()}"
        self.http = f"127.0.0.1:{reserve_port()}"
        self.db = str(db or Path(directory) / "qomax.db")
        self.token = token
        self.env = build_clean_env(QOMAX_ADDRESS=self.address, QOMAX_TOKEN=token) | dict(env)
        self._directory = directory
        self._log = Path(directory) / f"server-{self.address.rpartition(':')[2]}.log"
        self._command = [*command, "serve", "--listen", self.address, "--http", self.http]
        self._command += ["--db", self.db, *options]
        self.process = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    @property
    def log(self):
        return self._log.read_text()

    def launch(self):
        with self._log.open("a") as log:
            self._previous_start_count = self.log.count("Serving gRPC")
            self.process = subprocess.Popen(
                self._command, cwd=self._directory, env=self.env, stdout=log, stderr=log
            )
        return self

    def wait_until_ready(self):
        def has_started():
            assert self.process.poll() is None, self.log
            return self.log.count("Serving gRPC") > self._previous_start_count

        wait_until(has_started)
        return self

    def start(self):
        return self.launch().wait_until_ready()

    def kill(self, signum=signal.SIGKILL):
        self.process.send_signal(signum)
        return self.process.wait()

    def restart(self):
        self.kill()
        return self.start()

    def create_client(self, **options):
        return qomax.Client(self.address, **{"token": self.token} | options)

    def create_channel(self):
        return grpc.insecure_channel(self.address, [("grpc.enable_http_proxy", 0)])

    def create_stub(self):
        return QoMaxServiceStub(self.create_channel())

    def run_cli(self, *args, code=0, **options):
        """Run `qomax ARGS` against this server, and check its exit code."""
        result = subprocess.run(
            [*QOMAX, *map(str, args)], env=self.env, capture_output=True, text=True, **options
        )
        assert result.returncode == code, result.stdout + result.stderr
        assert "Traceback" not in result.stderr, result.stderr
        return result

    def start_python(self, script, *args, **options):
        """Start a Python process whose default client connects to this server."""
        command = [sys.executable, "-c", script, *map(str, args)]
        return subprocess.Popen(command, env=self.env, text=True, **options)

    def http_get(self, path, headers=None):
        if headers is None:
            headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        with _proxyless_opener.open(
            urllib.request.Request(f"http://{self.http}{path}", None, headers)
        ) as response:
            return response.read().decode()

    def get_metrics(self):
        """Return the samples, keyed by metric name and label values sorted by label name."""
        return {
            (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
            for family in text_string_to_metric_families(self.http_get("/metrics"))
            for sample in family.samples
        }
