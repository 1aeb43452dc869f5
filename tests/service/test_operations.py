"""Server startup, shutdown, authentication, TLS, overload, backup and copy."""

import asyncio
import signal
import sqlite3
import ssl
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import qomax
from qomax.v1 import qomax_pb2 as pb
from qomax_server.auth import TokenSet
from qomax_server.config import Address, ServerConfig
from qomax_server.errors import StartupError
from qomax_server.service.health_socket import query_health_socket, serve_health_socket
from tests.ports import reserve_port
from tests.postgres import PASSWORD
from tests.servers import QOMAX, Server, build_clean_env, wait_until


def get_startup_error(directory, *options):
    """Run `qomax serve`, check that it fails without a traceback, and return its stderr."""
    address = f"127.0.0.1:{reserve_port()}"
    command = [*QOMAX, "serve", "--listen", address, "--http", "off", *options]
    result = subprocess.run(
        command, cwd=directory, env=build_clean_env(), capture_output=True, text=True, timeout=60
    )
    assert result.returncode in (1, 2)
    assert "Traceback" not in result.stderr
    return result.stderr


def test_sigterm_shuts_down_cleanly(server, tmp_path):
    with server.create_client() as client:
        client.create_study("s", ["a"]).next_arm().report(1)
    event_stream = server.create_stub().WatchStudy(pb.WatchStudyRequest(study="s"))
    next(event_stream)
    assert server.kill(signal.SIGTERM) == 0
    with pytest.raises(grpc.RpcError, match="the server is stopping"):
        list(event_stream)
    assert "Stopping" in server.log
    assert "Traceback" not in server.log
    assert not (tmp_path / "qomax.db-wal").exists()


def test_second_server_cannot_use_the_same_file_or_ports(server, tmp_path):
    (tmp_path / "link.db").symlink_to(server.db)
    assert "another server is using" in get_startup_error(tmp_path, "--db", "link.db")
    assert "--listen" in get_startup_error(tmp_path, "--db", ":memory:", "--listen", server.address)
    assert "--http" in get_startup_error(tmp_path, "--db", ":memory:", "--http", server.http)


def test_foreign_database_file_is_rejected_and_not_modified(tmp_path):
    with closing(sqlite3.connect(tmp_path / "other.db")) as connection:
        connection.execute("CREATE TABLE studies (name)")
    (tmp_path / "notes.txt").write_text("not a database, but long enough to be read as one" * 9)
    for name, message in [("other.db", "another program's"), ("notes.txt", "not a database")]:
        original_bytes = (tmp_path / name).read_bytes()
        assert message in get_startup_error(tmp_path, "--db", name)
        assert (tmp_path / name).read_bytes() == original_bytes
    assert "there is no directory" in get_startup_error(tmp_path, "--db", "typo/qomax.db")


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "example.org"])
def test_non_loopback_address_requires_a_token_or_no_auth(host):
    loopback_address = Address("localhost", 1)
    external_address = Address(host, 1)
    for listen, http in [(external_address, None), (loopback_address, external_address)]:
        settings = {"listen": listen, "http": http, "db": ":memory:"}
        with pytest.raises(StartupError, match="QOMAX_TOKEN"):
            ServerConfig(**settings, tokens=TokenSet(" "))
        assert ServerConfig(**settings, tokens=TokenSet(), no_auth=True).no_auth
        assert "secret" not in repr(ServerConfig(**settings, tokens=TokenSet("secret")))


def test_either_token_authenticates_on_both_ports_and_is_never_printed(tmp_path):
    with Server(tmp_path, token="first-secret", env={"QOMAX_SECOND_TOKEN": "new-secret"}) as server:
        outputs = []
        for token in ("first-secret", "new-secret\n"):
            with server.create_client(token=token) as client:
                study = client.create_study("s", ["a"])
                outputs += [repr(client), repr(vars(client._connection)), repr(study)]
            outputs.append(
                server.http_get("/metrics", {"Authorization": f"Bearer {token.strip()}"})
            )
        for token in ("", "wrong-secret"):
            with pytest.raises(qomax.Unauthenticated, match="QOMAX_TOKEN") as error_info:
                server.create_client(token=token).list_studies()
            outputs.append(str(error_info.value))
            with pytest.raises(urllib.error.HTTPError, match="401"):
                server.http_get("/metrics", {"Authorization": f"Bearer {token}"})
        channel = server.create_channel()
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            ProtoReflectionDescriptorDatabase(channel).get_services()
        response = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert response.status == response.SERVING
        assert server.http_get("/healthz", {}) == "SERVING\n"
        assert "secret" not in "".join([*outputs, server.log, server.http_get("/metrics")])


def test_database_password_is_never_printed(tmp_path, postgres):
    url = postgres.create_database()
    with Server(tmp_path, db=url) as server:
        assert PASSWORD not in server.log + server.http_get("/metrics")
    for invalid_url in [
        url.replace("hunter", "hunter-wrong"),
        url.replace("hunter-of", "hunter@of"),
        url.replace("hunter-of", "hunter/of"),
        url.replace("hunter-of", "hunter%of"),
        url.replace("postgresql", "postgresql+psycopg"),
        f"host=127.0.0.1 password={PASSWORD}",
    ]:
        message = get_startup_error(tmp_path, "--db", invalid_url)
        assert "hunter" not in message
        assert "tails" not in message


@pytest.fixture
def issue_certificate(tmp_path):
    """Return a function that issues a certificate, and returns the CA, cert and key paths."""
    authorities = {"trusted": trustme.CA(), "untrusted": trustme.CA()}

    def write_pem_files(authority, name):
        certificate = authorities[authority].issue_cert("127.0.0.1")
        blobs = (
            authorities[authority].cert_pem,
            certificate.cert_chain_pems[0],
            certificate.private_key_pem,
        )
        paths = [str(tmp_path / f"{name}.{kind}") for kind in ("ca", "cert", "key")]
        for blob, path in zip(blobs, paths, strict=True):
            blob.write_to_path(path)
        return paths

    return write_pem_files


def test_tls_serves_both_ports_and_the_cli(tmp_path, issue_certificate):
    ca, cert, key = issue_certificate("trusted", "server")
    with Server(tmp_path, "--tls-cert", cert, "--tls-key", key, token="t") as server:
        server.run_cli("create", "s", "a", "--tls-ca", ca)
        with server.create_client(tls_ca=ca) as client:
            client.get_study("s").next_arm().report(1)
        for options in (
            {},
            {"tls": True},
            {"tls_ca": issue_certificate("untrusted", "untrusted-peer")[0]},
        ):
            with pytest.raises(qomax.Unavailable, match="TLS"):
                server.create_client(connect_seconds=0, **options).list_studies()
        context = ssl.create_default_context(cafile=ca)
        with urllib.request.urlopen(f"https://{server.http}/healthz", context=context) as response:
            assert response.read() == b"SERVING\n"
    assert "both" in get_startup_error(tmp_path, "--tls-cert", cert)
    assert "own unencrypted key" in get_startup_error(
        tmp_path, "--tls-cert", cert, "--tls-key", issue_certificate("trusted", "second")[2]
    )


def test_client_certificates_are_verified(tmp_path, issue_certificate):
    ca, cert, key = issue_certificate("trusted", "server")
    with Server(tmp_path, "--tls-cert", cert, "--tls-key", key, "--tls-client-ca", ca) as server:

        def list_studies(cert=None, key=None):
            options = {"client_cert": cert, "client_key": key, "connect_seconds": 0}
            return server.create_client(tls_ca=ca, **options).list_studies()

        assert list_studies(*issue_certificate("trusted", "worker")[1:]) == []
        for identity in ([], issue_certificate("untrusted", "untrusted-peer")[1:]):
            with pytest.raises(qomax.Unavailable):
                list_studies(*identity)


def test_overload_is_rejected_immediately_and_the_sdk_backs_off(tmp_path):
    with Server(tmp_path, "--max-waiting", "2") as server, server.create_client() as client:
        study = client.create_study("s", ["a", "b"])
        stub = server.create_stub()
        futures = [stub.NextArm.future(pb.NextArmRequest(study="s")) for _ in range(300)]
        codes = [future.code() for future in futures]
        assert set(codes) == {grpc.StatusCode.OK, grpc.StatusCode.RESOURCE_EXHAUSTED}
        assert study.status().open == codes.count(grpc.StatusCode.OK)

        with ThreadPoolExecutor(16) as pool:
            list(pool.map(lambda _: study.optimize(lambda trial: 1, n_trials=10), range(16)))
        assert study.status().completed == 160


def test_backup_taken_under_load_can_be_restored(server, tmp_path):
    stop_event = threading.Event()
    backup_path = tmp_path / "copy of #1.db"
    with server.create_client() as client, ThreadPoolExecutor() as pool:
        study = client.create_study("s", ["a", "b"])

        def run_worker():
            while not stop_event.is_set():
                study.report_many({trial.id: trial.seed for trial in study.next_arms(5)})

        worker_future = pool.submit(run_worker)
        min_result_count = wait_until(lambda: study.status().completed)
        server.run_cli("backup", backup_path, "--db", server.db)
        stop_event.set()
        worker_future.result()
        post_backup_trial = study.next_arm()
        history = {record.id: record for record in study.history()}
    assert "--force" in server.run_cli("backup", backup_path, "--db", server.db, code=1).stderr
    server.run_cli("backup", server.db, "--db", server.db, "--force", code=1)
    server.run_cli("copy", "--db", backup_path, "--to", ":memory:")
    assert not list(backup_path.parent.glob(f"{backup_path.name}?*"))  # A lock prevents --force.

    with (
        Server(tmp_path, db=backup_path) as restored_server,
        restored_server.create_client() as client,
    ):
        study = client.get_study("s")
        results = list(study.history(state="completed"))
        assert min_result_count <= len(results) == study.status().completed
        assert all(history[record.id] == record for record in results)
        while len(list(study.history())) < len(history):
            study.next_arms(1000)
        with pytest.raises(qomax.NotFound):
            study.report(post_backup_trial.id, 1)


def test_study_continues_after_a_copy_to_postgresql(server, tmp_path, postgres):
    url = postgres.create_database()
    with server.create_client() as client:
        study = client.create_study("é", {"a": {"x": 1}, "b": None}, budget=1501)
        study.report_many({trial.id: trial.seed for trial in study.next_arms(1500)})
        study.void([study.status().best.id])
        open_trial = study.next_arm(lease_seconds=600, key="job")
        expected_state = study.status(), list(study.history())
    assert "stop it first" in server.run_cli("copy", "--db", server.db, "--to", url, code=1).stderr
    server.kill()
    server.run_cli("copy", "--db", server.db, "--to", url)
    assert "already has" in server.run_cli("copy", "--db", server.db, "--to", url, code=1).stderr

    with Server(tmp_path, db=url) as target_server, target_server.create_client() as client:
        study = client.get_study("é")
        assert (study.status(), list(study.history())) == expected_state
        assert study.next_arm(key="job").id == open_trial.id
        study.report(open_trial.id, 1)
        study.optimize(lambda trial: 0)
        events = list(study.watch())
        assert [event.sequence for event in events] == list(range(1, len(events) + 1))
        assert events[-1].kind == "finished"


@pytest.mark.skipif(sys.platform != "linux", reason="the health socket needs Linux")
def test_healthcheck_needs_neither_the_http_port_nor_the_tls_flags(tmp_path, issue_certificate):
    ca, cert, key = issue_certificate("trusted", "server")
    unused_address = f"127.0.0.1:{reserve_port()}"

    def run_healthcheck(listen, http):
        command = [sys.executable, "-m", "qomax_server.healthcheck"]
        env = build_clean_env(QOMAX_LISTEN=listen, QOMAX_HTTP=http)
        result = subprocess.run(command, env=env, capture_output=True, text=True)
        assert not result.stderr
        return result.returncode

    with Server(tmp_path, "--tls-cert", cert, "--tls-key", key, "--tls-client-ca", ca) as server:
        assert run_healthcheck(unused_address, server.http) == 0
        assert run_healthcheck(server.address, "off") == 0
        assert run_healthcheck(server.address, unused_address) == 0
    assert run_healthcheck(server.address, server.http) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="the health socket needs Linux")
@pytest.mark.parametrize("is_serving", [False, True])
def test_health_socket_reports_the_status(is_serving):
    port = reserve_port()

    async def query_status():
        async with serve_health_socket(port, lambda: is_serving):
            return await asyncio.to_thread(query_health_socket, port, 30)

    assert asyncio.run(query_status()) is is_serving
