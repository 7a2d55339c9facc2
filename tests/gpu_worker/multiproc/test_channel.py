"""Messages and heartbeats on a stream to node 0."""

import signal
import subprocess
import sys
from contextlib import contextmanager
from queue import Empty, Queue

import pytest

from gpu_worker.multiproc.channel import loading_timeout
from gpu_worker.multiproc.transport import join
from octavo_core.pb.ranks_pb2 import RankMessage
from octavo_core.settings.service import ServiceSettings
from tests.support.programs import ROOT
from tests.support.services import PATIENCE

OPEN = ServiceSettings()
CALLER = """
import sys
from gpu_worker.multiproc.transport import RankMessage, ServiceSettings, join

with join(("127.0.0.1", int(sys.argv[1])), ServiceSettings(), lambda *_: None, None) as channel:
    channel.send(RankMessage(ready=True))
    input()
"""


@contextmanager
def caller_process(server):
    command = [sys.executable, "-c", CALLER, str(server.address[1])]
    with subprocess.Popen(command, stdin=subprocess.PIPE, cwd=ROOT) as process:
        try:
            yield process
        finally:
            process.kill()


def test_messages_arrive_complete_and_in_order_and_then_the_end(node_0):
    (server, inbox), replies = node_0(OPEN), Queue()
    messages = [RankMessage(plan=body) for body in (b"", bytes(range(256)) * 40_000, b"x")]
    with join(server.address, OPEN, lambda _, message: replies.put(message), None) as caller:
        for message in messages:
            caller.send(message)
        for _ in messages:
            channel, message = inbox.get(timeout=PATIENCE)
            channel.send(message)
        channel.close()
        server.close()
        assert [replies.get(timeout=PATIENCE) for _ in messages] == messages
        assert "died" in replies.get(timeout=PATIENCE).lost


def test_heartbeats_keep_a_quiet_stream_open_and_a_death_ends_it(node_0):
    server, inbox = node_0(OPEN, timeout=2)
    with caller_process(server):
        assert inbox.get(timeout=PATIENCE)[1].ready
        with pytest.raises(Empty):
            inbox.get(timeout=3)
    assert "died" in inbox.get(timeout=PATIENCE)[1].lost


def test_loading_is_never_given_less_time_than_a_step():
    assert (loading_timeout(5), loading_timeout(600)) == (120, 600)


def test_silence_ends_the_stream_and_holds_up_no_sender(node_0):
    server, inbox = node_0(OPEN)
    with caller_process(server) as process:
        channel, _ = inbox.get(timeout=PATIENCE)
        process.send_signal(signal.SIGSTOP)
        channel.timeout = 1
        channel.send(RankMessage(plan=bytes(64 << 20)))  # far more than the sockets can hold
        assert "silent for 1 s" in inbox.get(timeout=PATIENCE)[1].lost
        server.close()
