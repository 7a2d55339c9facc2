from contextlib import ExitStack
from queue import Queue

import pytest

from gpu_worker.multiproc.transport import JoinServer


@pytest.fixture
def node_0():
    """Starts the server of the master port. Gives it, and the queue of what it receives."""
    with ExitStack() as stack:

        def listen(service, timeout=60):
            inbox = Queue()
            server = JoinServer(("127.0.0.1", 0), service, lambda *item: inbox.put(item), timeout)
            stack.callback(server.close)
            return server, inbox

        yield listen
