import threading
import weakref
from contextlib import closing

import pytest

from octavo_core.runtime.fair_pool import FairPool

PATIENCE = 60


def test_a_tenant_with_stuck_jobs_leaves_threads_for_another():
    finish = threading.Event()
    with closing(FairPool("test", threads=3, share=2)) as pool:
        stuck = [pool.submit("heavy", finish.wait, PATIENCE) for _ in range(10)]
        assert pool.submit("light", pow, 2, 3).result(PATIENCE) == 8
        assert not any(job.done() for job in stuck)
        finish.set()
        assert all(job.result(PATIENCE) for job in stuck)


def test_tenants_take_turns_on_too_few_threads_and_a_cancelled_job_never_runs():
    begin, order = threading.Event(), []
    with closing(FairPool("test", threads=1, share=1)) as pool:
        pool.submit("c", begin.wait, PATIENCE)
        jobs = [pool.submit(name[0], order.append, name) for name in ("a1", "a2", "a3", "b1", "b2")]
        jobs.pop(2).cancel()
        begin.set()
        for job in jobs:
            job.result(PATIENCE)
        with pytest.raises(ZeroDivisionError):
            pool.submit("a", divmod, 1, 0).result(PATIENCE)
    assert order == ["a1", "b1", "a2", "b2"]


def test_a_cancelled_job_lets_go_of_its_arguments_before_its_turn():
    finish, prompt = threading.Event(), {"a large prompt"}
    with closing(FairPool("test", threads=1, share=1)) as pool:
        pool.submit("a", finish.wait, PATIENCE)
        job, prompt = pool.submit("a", len, prompt), weakref.ref(prompt)
        was_held = prompt() is not None
        job.cancel()
        is_held = prompt() is not None
        finish.set()
    assert was_held and not is_held


def test_a_backlog_stays_on_its_thread_while_no_other_tenant_waits():
    begin = threading.Event()

    def job():
        begin.wait(PATIENCE)
        return threading.get_ident()

    with closing(FairPool("test", threads=3, share=1)) as pool:
        jobs = [pool.submit("a", job) for _ in range(20)]
        begin.set()
        assert len({each.result(PATIENCE) for each in jobs}) == 1
