"""The real scheduler with one fake replica. Time and results are fed by hand."""

from dataclasses import replace

from octavo_core.pb import internal_pb2 as pb
from octavo_core.protocol import codec
from octavo_core.settings.scheduler import PlannerSettings
from octavo_core.settings.service import ServiceSettings
from scheduler_svc.scheduler import Scheduler
from tests.support.planning import Rig


class Bench:
    def __init__(self, planning=None, **limits):
        self.rig = Rig(**limits)  # for its requests and its engine
        service = ServiceSettings(heartbeat_timeout=5, step_timeout=20)
        self.scheduler = Scheduler(service, PlannerSettings(**planning or {}), None)
        self.replica = self.scheduler.attach(self.rig.spec, b"")
        self.plans = self.replica.messages()

    def submit(self, router, request_id, prompt, max_tokens=2, features=(), requeued=False, **more):
        request = self.rig.request(prompt, max_tokens, **more)
        sent = [replace(request, id=request_id)]
        submission = codec.encode_submission(self.replica.id, sent, requeued)
        submission.features.extend(features)
        message = pb.FromRouter(submissions=[submission])
        self.scheduler.receive(router, router.decode_submissions(message))
        return self.rig.expected(request.id)

    def wait(self, seconds):
        """The replica's heartbeats go on meanwhile."""
        for _ in range(int(seconds)):
            self.replica.silent_seconds = 0
            self.scheduler.tick(1)

    async def run(self):
        while self.replica.planner.in_flight:
            plan = codec.decode_plan(await anext(self.plans))
            self.scheduler.complete(self.replica, self.rig.engine.launch(plan).output, 0.0)


async def heard(router):
    """The tokens and the end of each request, from the one message that has gathered."""
    tokens, ends = {}, {}
    for update in codec.decode_updates((await anext(router.messages())).updates):
        tokens.setdefault(update.request_id, []).extend(update.token_ids)
        ends[update.request_id] = update.end
    return tokens, ends
