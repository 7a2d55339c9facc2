"""Ctrl-C may strike the blocking client anywhere, and above all while gRPC holds a lock."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from threading import Thread, Timer, main_thread

import pytest

from octavo import Client, SamplingParams
from octavo.blocking_call import deferred_interrupt
from tests.support.services import Cluster

ONE = SamplingParams(max_tokens=1)
ENDLESS = SamplingParams(max_tokens=8000, ignore_eos=True)


@pytest.fixture(scope="module")
def router():
    """Its model runs one request at a time, and an endless one for longer than a test may last."""
    with Cluster() as cluster:
        scheduler = cluster.scheduler()
        cluster.fake_worker(scheduler, b"", max_num_seqs=1, step_seconds=0.005)
        yield cluster.router(scheduler).ready()


def is_interrupted_at_lock(number, call):
    """Sends Ctrl-C as the call has just taken its so-manyth lock, if it takes so many."""
    locks = count()

    def watch(_, event, function):
        takes = event == "c_return" and function.__name__ in ("__enter__", "acquire")
        if takes and next(locks) == number:
            signal.raise_signal(signal.SIGINT)

    try:
        sys.setprofile(watch)
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def serves_another_thread(client):
    replies = []
    thread = Thread(target=lambda: replies.append(client.generate([1], ONE)), daemon=True)
    thread.start()
    thread.join(20)
    return bool(replies)


@pytest.mark.parametrize(
    "call", [lambda c: c.generate([1], ONE), Client.models], ids=["stream", "unary"]
)
def test_client_is_usable_after_ctrl_c_at_any_lock(router, call):
    client = Client(router.grpc_address)
    call(client)
    for number in count():
        if not is_interrupted_at_lock(number, lambda: call(client)):
            break
        assert serves_another_thread(client), f"it hangs after lock {number}"
    assert number > 3
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    client.close()


def test_ctrl_c_ends_a_wait_and_its_work_on_the_server(router):
    with Client(router.grpc_address) as client:
        first = client.generate_stream([1], ENDLESS)
        next(first)
        Timer(0.2, signal.pthread_kill, (main_thread().ident, signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            client.generate([1], ENDLESS)  # which is queued behind the first
        first.close()
        assert client.generate([1], ONE, timeout=10).outputs[0].finish_reason == "length"


@pytest.fixture
def own_handler():
    yield lambda handler: signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGINT, signal.default_int_handler)


def test_a_programs_handler_that_raises_nothing_lets_the_call_finish(router, own_handler):
    heard, replies = [], []
    own_handler(lambda number, _: heard.append(number))
    with Client(router.grpc_address) as client:
        assert not is_interrupted_at_lock(3, lambda: replies.append(client.generate([1], ONE)))
    assert heard == [signal.SIGINT] and replies[0].outputs[0].finish_reason == "length"


def test_a_handler_that_the_program_saved_during_a_call_still_raises_after_it(own_handler):
    saved = []

    def stop(*_):
        if saved:
            raise SystemExit
        saved.append(own_handler(signal.SIG_IGN))

    own_handler(stop)
    with deferred_interrupt():
        signal.raise_signal(signal.SIGINT)
    assert signal.getsignal(signal.SIGINT) is signal.SIG_IGN
    own_handler(saved[0])
    with pytest.raises(SystemExit):
        signal.raise_signal(signal.SIGINT)


def test_a_unary_call_off_the_main_thread_starts_no_thread(router, monkeypatch):
    started, start = [], Thread.start
    monkeypatch.setattr(Thread, "start", lambda thread: (started.append(thread), start(thread)))
    with Client(router.grpc_address) as client, ThreadPoolExecutor(1) as pool:
        assert pool.submit(client.models).result()
    assert len(started) == 1  # the pool's
