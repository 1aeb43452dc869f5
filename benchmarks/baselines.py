"""The baselines of the speed benchmark: Optuna's gRPC service, and an empty gRPC call."""

import asyncio
import multiprocessing
import socket
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc
import optuna
import uvloop
from optuna.storages import GrpcStorageProxy, JournalStorage, run_grpc_proxy_server
from optuna.storages.journal import JournalFileBackend

from benchmarks.load import StepTimer
from benchmarks.workloads import ARMS, sample_reward
from tests.ports import reserve_port
from tests.servers import wait_until

HOST = "127.0.0.1"

optuna.logging.set_verbosity(optuna.logging.ERROR)
warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)


@contextmanager
def run_server_process(serve: Callable[..., None], *args: object) -> Iterator[int]:
    """Run `serve(port, *args)` in a child process, and yield the port."""

    def is_listening() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((HOST, port)) == 0

    port = reserve_port()
    process = multiprocessing.get_context("forkserver").Process(target=serve, args=(port, *args))
    process.start()
    try:
        wait_until(is_listening)
        yield port
    finally:
        process.kill()
        process.join()


def serve_optuna(port: int, directory: Path, thread_count: int) -> None:
    """Serve Optuna's fastest durable storage, the journal file."""
    storage = JournalStorage(JournalFileBackend(str(directory / f"journal-{port}.log")))
    optuna.create_study(storage=storage, study_name="bench", direction="maximize")
    run_grpc_proxy_server(
        storage, host=HOST, port=port, thread_pool=ThreadPoolExecutor(thread_count)
    )


def run_optuna_worker(port: int, timer: StepTimer) -> None:
    def objective(trial: optuna.Trial) -> float:
        timer.record_step()
        return sample_reward(trial.suggest_categorical("arm", ARMS))

    storage = GrpcStorageProxy(host=HOST, port=port)
    sampler = optuna.samplers.RandomSampler()
    study = optuna.load_study(study_name="bench", storage=storage, sampler=sampler)
    timer.start()
    study.optimize(objective, timeout=timer.seconds)


def serve_empty_rpc(port: int) -> None:
    async def handle_call(request: bytes, context: object) -> bytes:
        return b""

    async def serve() -> None:
        server = grpc.aio.server()
        methods = {"Call": grpc.unary_unary_rpc_method_handler(handle_call)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Empty", methods)])
        server.add_insecure_port(f"{HOST}:{port}")
        await server.start()
        await asyncio.Event().wait()

    uvloop.run(serve())


def run_empty_rpc_client(port: int, timer: StepTimer) -> None:
    with grpc.insecure_channel(f"{HOST}:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.unary_unary("/Empty/Call")
        call(b"")
        timer.start()
        while timer.record_step():
            call(b"")
