"""Who gets through the master port."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from gpu_worker.multiproc.auth import _GREETING, _SIZE, Door, _proof, _read, knock
from octavo_core.errors import StartupError
from tests.support.services import PATIENCE

TOKEN = "sésame"


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener


@pytest.fixture
def door(listener):
    with closing(Door(listener, TOKEN)) as door:
        yield door


def attend(door, caller, *arguments):
    """Keep the door until the caller is done. Returns its future, and how many were admitted."""
    admitted = 0
    with ThreadPoolExecutor() as pool:
        call = pool.submit(caller, *arguments)
        while not call.done():
            for peer in door.admit(0.01):
                admitted += 1
                peer.close()
    return call, admitted


def enter(address, token):
    knock(address, token, PATIENCE).close()


@pytest.mark.parametrize("token", ["sesame", ""])
def test_a_wrong_token_is_refused_and_the_right_one_still_gets_in(door, token, caplog):
    for _ in range(2):
        call, admitted = attend(door, enter, door.address, token)
        assert admitted == 0
        with pytest.raises(StartupError, match=r"refused this node's token.*--internal-token"):
            call.result()
    assert caplog.text.count("Refused a caller at 127.0.0.1") == 1
    call, admitted = attend(door, enter, door.address, TOKEN)
    assert (call.result(), admitted) == (None, 1)


def test_an_answer_is_good_for_one_challenge(door):
    answers = []

    def answer_as_the_first_time():
        with socket.create_connection(door.address, PATIENCE) as peer:
            nonces = _read(peer, len(_GREETING) + _SIZE)[-_SIZE:] + bytes(_SIZE)
            answers.append(bytes(_SIZE) + _proof(TOKEN, b"caller", nonces))
            peer.sendall(answers[0])
            _read(peer, _SIZE)

    assert [attend(door, answer_as_the_first_time)[1] for _ in range(2)] == [1, 0]


def test_callers_that_stall_are_dropped_and_hold_up_nobody(door, monkeypatch):
    monkeypatch.setattr("gpu_worker.multiproc.auth.MOST_UNPROVEN", 3)
    with ExitStack() as stack:
        idle = [
            stack.enter_context(socket.create_connection(door.address, PATIENCE)) for _ in range(3)
        ]
        idle[-1].sendall(b"half an answer")
        call, admitted = attend(door, enter, door.address, TOKEN)
        assert (call.result(), admitted) == (None, 1)
        _read(idle[0], len(_GREETING) + _SIZE)
        assert idle[0].recv(1) == b""


@pytest.mark.parametrize(
    ("greeting", "complaint"), [(_GREETING, "lacks the token"), (b"SSH-2.0-OpenSSH", "no node 0")]
)
def test_a_listener_must_prove_itself_too_and_is_not_told_the_token(listener, greeting, complaint):
    with ThreadPoolExecutor() as pool:
        call = pool.submit(enter, listener.getsockname(), TOKEN)
        with listener.accept()[0] as peer:
            peer.sendall(greeting + bytes(_SIZE))
            if greeting == _GREETING:
                answer = _read(peer, 2 * _SIZE)
                assert TOKEN.encode() not in answer
                peer.sendall(answer[_SIZE:])  # the caller's own proof
            with pytest.raises(StartupError, match=complaint):
                call.result(PATIENCE)
