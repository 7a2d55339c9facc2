import socket
from queue import Empty, Queue

import pytest

from gpu_worker.multiproc.channel import Kind, Line, loading_patience
from tests.support.services import PATIENCE


@pytest.fixture
def ends():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        near = socket.create_connection(listener.getsockname())
        with near, listener.accept()[0] as far:
            yield near, far


def listen(end, patience=None):
    inbox = Queue()
    return Line(end, inbox.put, patience), inbox


def test_messages_arrive_whole_and_in_order_and_then_the_end(ends):
    (sender, _), (_, inbox) = map(listen, ends)
    bodies = [b"", bytes(range(256)) * 40_000, b"x"]
    for body in bodies:
        sender.send(Kind.PLAN, body)
    assert [inbox.get(timeout=PATIENCE).body for _ in bodies] == bodies
    sender.close()
    assert "died" in inbox.get(timeout=PATIENCE).text()


def test_beats_keep_a_quiet_line_open(ends):
    (_, inbox), (other, _) = listen(ends[0], patience=1.5), listen(ends[1])
    with pytest.raises(Empty):
        inbox.get(timeout=2.5)
    other.close()
    assert inbox.get(timeout=PATIENCE).kind is Kind.LOST


def test_loading_is_never_given_less_time_than_a_step():
    assert (loading_patience(5), loading_patience(600)) == (120, 600)


def test_silence_ends_the_line_and_frees_a_stuck_sender(ends):
    line, inbox = listen(ends[0], patience=1)
    line.send(Kind.PLAN, bytes(64 << 20))  # far more than the sockets can hold
    assert "silent for 1 s" in inbox.get(timeout=PATIENCE).text()
