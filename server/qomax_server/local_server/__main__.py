"""The subprocess of `qomax_server.local`. It prints `ready ADDRESS` or `failed MESSAGE`."""

import asyncio
import os
import signal
import sys

import uvloop

from qomax_server.auth import TokenSet
from qomax_server.config import Address, ServerConfig
from qomax_server.errors import StartupError
from qomax_server.service.server import serve


async def _terminate_on_parent_exit(parent_pid: int) -> None:
    # Polls, because the parent's forked children would keep a pipe open.
    while os.getppid() == parent_pid:  # noqa: ASYNC110
        await asyncio.sleep(0.2)
    signal.raise_signal(signal.SIGTERM)


async def _main(parent_pid: int) -> None:
    config = ServerConfig(
        listen=Address("127.0.0.1", 0),
        http=None,
        db=os.environ["QOMAX_DB"],
        tokens=TokenSet(os.environ["QOMAX_TOKEN"]),
    )
    parent_monitor = asyncio.create_task(_terminate_on_parent_exit(parent_pid))
    try:
        await serve(config, lambda address: print("ready", address, flush=True))
    except StartupError as error:
        print("failed", error)
    parent_monitor.cancel()


if __name__ == "__main__":
    uvloop.run(_main(int(sys.argv[1])))
