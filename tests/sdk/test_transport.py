"""The SDK on slow links, behind nginx, with the system's CAs and without Unix."""

import shutil
import socket
import subprocess
import threading
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
import trustme

import qomax
from qomax import _channel
from tests.ports import reserve_port
from tests.sdk.throttled_proxy import run_throttled_proxy
from tests.servers import ROOT, Server, wait_until

NGINX_CONFIG = """
daemon off; master_process off; pid nginx.pid; error_log error.log;
events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
    uwsgi_temp_path .; scgi_temp_path .;
    server {{
        listen 127.0.0.1:{port} http2;
        location / {{ grpc_pass grpc://{target}; }}
    }}
}}
"""


def build_records(megabytes):
    now = datetime.now(UTC)
    metadata = {"log": "x" * 100_000}
    return [
        qomax.Record(f"r{index}", "a", "completed", 1.0, None, metadata, None, "w", now, now, 0)
        for index in range(int(megabytes * 10))
    ]


def test_transfers_longer_than_ping_timeout_succeed(client, study_name, monkeypatch):
    monkeypatch.setattr(_channel, "_PING_TIMEOUT_MS", 1000)
    records = build_records(megabytes=1.5)
    client.create_study(f"{study_name}-source", ["a"]).import_records(records)
    with (
        run_throttled_proxy(client.address, bytes_per_second=500_000) as (address, _),
        qomax.Client(address, retry_seconds=0) as slow_client,
        ThreadPoolExecutor() as pool,
    ):
        study = slow_client.create_study(study_name, ["a"])
        download = pool.submit(list, slow_client.study(f"{study_name}-source").history())
        assert study.import_records(records) == len(download.result()) == len(records)


def test_frozen_server_is_detected_during_transfer(client, study_name, monkeypatch):
    monkeypatch.setattr(_channel, "_PING_TIMEOUT_MS", 500)
    with (
        run_throttled_proxy(client.address, bytes_per_second=500_000) as (address, freeze_event),
        qomax.Client(address, retry_seconds=0) as slow_client,
    ):
        study = slow_client.create_study(study_name, ["a"])
        threading.Timer(0.3, freeze_event.set).start()
        start_time = time.monotonic()
        with pytest.raises(qomax.Unavailable):
            study.import_records(build_records(megabytes=2))
        assert time.monotonic() - start_time < 15  # The transfer's own ping timeout is 20 s.


@pytest.fixture
def nginx_address(shared_server, tmp_path, require_program):
    nginx = require_program(shutil.which("nginx") or shutil.which("/usr/sbin/nginx"), "nginx")
    port = reserve_port()
    config_path = tmp_path / "nginx.conf"
    config_path.write_text(NGINX_CONFIG.format(port=port, target=shared_server.address))

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([nginx, "-p", tmp_path, "-c", config_path, "-e", "stderr"]) as process:
        try:
            wait_until(is_listening, seconds=10)
            yield f"127.0.0.1:{port}"
        finally:
            process.terminate()


def test_nginx_body_limit_rejects_import_without_retries(nginx_address, study_name):
    with qomax.Client(nginx_address, retry_seconds=10) as client:
        study = client.create_study(study_name, ["a"])
        with pytest.raises(qomax.InvalidArgument, match="client_max_body_size"):
            study.import_records(build_records(megabytes=6))
        assert study.import_records(build_records(megabytes=0.5)) == 5


@pytest.mark.parametrize("thread_count", [1, 8])
def test_work_stream_stays_under_nginx_body_limit(
    nginx_address, study_name, tmp_path, thread_count
):
    def run_worker(study):
        while trial := study.next_arm():
            trial.report(1, {"log": "x" * 50_000})

    with (
        qomax.Client(nginx_address, retry_seconds=0) as client,
        ThreadPoolExecutor(thread_count) as pool,
    ):
        study = client.create_study(study_name, ["a"], budget=80)
        list(pool.map(run_worker, [study] * thread_count))
    assert "too large" not in (tmp_path / "error.log").read_text()


def test_tls_trusts_system_certificates(tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    (tmp_path / "certs").mkdir()
    authority.cert_pem.write_to_path(tmp_path / "certs" / "0123abcd.0")
    with Server(tmp_path, "--tls-cert", "cert.pem", "--tls-key", "key.pem") as server:
        with pytest.raises(qomax.Unavailable):
            server.create_client(tls=True, connect_seconds=0).list_studies()
        for variable, name in [("SSL_CERT_FILE", "ca.pem"), ("SSL_CERT_DIR", "certs")]:
            with monkeypatch.context() as patch, server.create_client(tls=True) as client:
                patch.setenv(variable, str(tmp_path / name))
                assert client.list_studies() == []


def test_sdk_needs_no_unix_only_module_or_function(shared_server, study_name):
    script = """
import os, signal, sys
for name in ("fork", "register_at_fork", "killpg", "setsid", "getuid"):
    delattr(os, name)
del signal.SIGKILL, signal.SIGHUP
sys.modules.update(dict.fromkeys(["fcntl", "resource", "termios", "pwd", "uvloop"]))
import qomax, qomax_server
study = qomax.Client().create_study(sys.argv[1], ["a"], budget=3)
study.optimize(lambda trial: 1)
assert study.status().completed == 3
"""
    assert shared_server.start_python(script, study_name).wait() == 0
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    [uvloop] = [name for name in project["dependencies"] if name.startswith("uvloop")]
    assert uvloop.endswith("sys_platform != 'win32'")
