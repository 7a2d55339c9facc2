"""The step loop: launch each plan as it arrives, and report each step as it ends.

It runs in a thread of its own, and the network is somebody else's business. With a window of
plans, step n+1 is already queued on the device when step n ends, so the device never waits.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from queue import Empty, Queue
from threading import Thread

from gpu_worker.engine import Engine, LaunchedStep
from gpu_worker.service.threads import running_future
from octavo_core.errors import Unavailable
from octavo_core.protocol.plan import Plan, StepResult

Report = Callable[[StepResult], None]

# Blocking on a step would leave the next plan unlaunched until that step had ended. So while one
# is running, the loop waits on its inbox instead, and looks at the device this often.
_BUSY_POLL_SECONDS = 0.0001
_IDLE_POLL_SECONDS = 0.2


class StepLoop:
    def __init__(self, load_engine: Callable[[], Engine]) -> None:
        self.loaded: Future[Engine] = Future()
        self._inbox: Queue[tuple[Plan, Report] | Future[None]] = Queue()
        self._running: deque[tuple[LaunchedStep, Report]] = deque()
        self._idle: Future[None] | None = None  # of the latest `abandon`
        self._stalled_seconds = 0.0
        self._failure: BaseException | None = None
        self._stopping = False
        # The thread that uses the engine also loads it: torch's current device is per thread.
        self._thread = Thread(target=self._run, args=(load_engine,), name="steps", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def submit(self, plan: Plan, report: Report) -> None:
        """Queue a plan. `report` is called from the loop's thread."""
        self._inbox.put((plan, report))

    def abandon(self) -> Future[None]:
        """Drop the plans that have not been launched. It is done once the others have ended.

        For when their scheduler has gone. The next one must not be offered a worker that is stuck.
        """
        with self._inbox.mutex:  # all at once, or the loop might skip a plan and run the next
            self._inbox.queue.clear()
        self._inbox.put(idle := Future[None]())
        return idle

    def check(self, elapsed: float, step_timeout: float) -> None:
        """Raise if the engine has broken, or has gone `step_timeout` without ending a step."""
        if self._failure:
            raise self._failure
        if self.loaded.done():
            self._stalled_seconds += elapsed
        if self._stalled_seconds > step_timeout:
            raise Unavailable(f"A step has taken over {step_timeout:g} seconds (--step-timeout).")

    def stop(self, timeout: float) -> None:
        self._stopping = True
        self._thread.join(timeout)

    def _run(self, load_engine: Callable[[], Engine]) -> None:
        try:
            with closing(load_engine()) as engine:
                self.loaded.set_result(engine)
                while not self._stopping:
                    self._launch_next(engine)
                    self._report_finished()
        except BaseException as error:
            self._failure = error

    def _launch_next(self, engine: Engine) -> None:
        try:
            timeout = _BUSY_POLL_SECONDS if self._running else _IDLE_POLL_SECONDS
            item = self._inbox.get(timeout=timeout)
        except Empty:
            engine.check()
            if not self._running:
                self._stalled_seconds = 0.0
            return
        if isinstance(item, Future):
            # With no wait here, so that a replica whose step is stuck can still be closed.
            self._idle = item
        else:
            plan, report = item
            self._running.append((engine.launch(plan), report))

    def _report_finished(self) -> None:
        while self._running and self._running[0][0].done():
            step, report = self._running.popleft()
            report(step.result())
            self._stalled_seconds = 0.0
        if self._idle and not self._running:
            idle, self._idle = self._idle, None
            if idle.set_running_or_notify_cancel():
                idle.set_result(None)


async def run_own_plan(loop: StepLoop, plan: Plan) -> None:
    """Queue a plan that no scheduler sent, so whose result is for nobody, and wait for its end."""
    ended = running_future()
    loop.submit(plan, lambda _: ended.set_result(None))
    await asyncio.wrap_future(ended)
