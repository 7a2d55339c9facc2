"""The HTTP port on uvloop, which the router runs on."""

import asyncio
import socket
from contextlib import ExitStack

import psutil
import uvloop

from tests.router.scripted import http_port, running_router

BURST = 96


def test_burst_of_connections_is_accepted_in_a_few_passes_of_the_loop():
    async def passes():
        async with running_router(wait=False) as router, http_port(router) as port:
            count = 0
            with ExitStack() as clients:
                for _ in range(BURST):
                    clients.enter_context(socket.create_connection(("127.0.0.1", port)))
                files = psutil.Process().num_fds
                before = files()
                while files() < before + BURST:
                    await asyncio.sleep(0)
                    count += 1
        return count

    assert uvloop.run(passes()) < BURST / 3
