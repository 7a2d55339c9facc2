"""A fake scheduler that says only what a test tells it to, and a real router in-process."""

import asyncio
import contextlib
import hashlib

import grpc

from octavo_core.pb import inference_pb2_grpc, internal_pb2_grpc
from octavo_core.pb import internal_pb2 as pb
from octavo_core.protocol import codec
from octavo_core.protocol.replica import Load, ModelSpec, ReplicaSpec
from octavo_core.protocol.request import End, Update
from octavo_core.protocol.updates import UpdateBatch
from octavo_core.runtime import rpc
from octavo_core.settings.router import RouterSettings
from octavo_core.settings.service import DialSettings, ServiceSettings
from router.dispatch import Dispatcher
from router.grpc_server import GrpcServer
from router.http.server import HttpServer
from router.routing import probe
from router.routing.fleet import Fleet

PATIENCE = 60


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


def spec(
    replica_id,
    *,
    name="m",
    identity="one",
    bundle=b"",
    block_size=16,
    max_model_len=4096,
    aliases=(),
):
    model = ModelSpec(
        name=name,
        identity=identity,
        vocab_size=49152,
        max_model_len=max_model_len,
        block_size=block_size,
        aliases=aliases,
        tokenizer_digest=hashlib.sha256(bundle).hexdigest() if bundle else "",
    )
    return ReplicaSpec(
        id=replica_id, model=model, num_blocks=1000, max_num_seqs=64, max_num_batched_tokens=512
    )


class ScriptedScheduler(internal_pb2_grpc.SchedulerServicer):
    def __init__(self, *replicas, bundle=b""):
        self.replicas = replicas
        self.bundle = bundle
        self.draining = set()
        self.silent = False
        self.submissions = asyncio.Queue()
        self.aborts = []
        self.withdrawals = []
        self.prefills_ended = []
        self.requeued = set()  # ids of the requests that were submitted as such
        self.loads = {}  # by replica id, the figures that differ from an idle one's
        self.claims = []  # (replica id, tokens)
        self.grants = self.answers_claims = True
        self.probes = []  # replica ids. Probes are answered here, and are not among `submissions`.
        self.broken = set()  # ids of the replicas that fail probes
        self.messages = self.connections = self.fetches = 0
        self._outbox = asyncio.Queue()

    async def __aenter__(self):
        self._server = rpc.new_server()
        internal_pb2_grpc.add_SchedulerServicer_to_server(self, self._server)
        self.address = f"127.0.0.1:{rpc.listen(self._server, '127.0.0.1', 0)}"
        await self._server.start()
        return self

    async def __aexit__(self, *_):
        await self.crash()

    async def crash(self):
        await self._server.stop(None)

    async def submission(self):
        """The next submission: its replica's id and its requests."""
        return await asyncio.wait_for(self.submissions.get(), PATIENCE)

    def announce(self, *replicas):
        self.replicas = replicas
        listed = pb.ReplicaList(replicas=map(codec.encode_replica, replicas))
        self._outbox.put_nowait(pb.ToRouter(replica_list=listed))

    def send(self, request, token_ids=(), *, at=None, end=None, error=""):
        offset = len(request.output) if at is None else at
        self.send_all([Update(request.id, offset, token_ids, end=end, error=error)])

    def admit(self, request):
        self.send_all([Update(request.id, len(request.output), cached_tokens=0)])

    def send_all(self, updates):
        self._outbox.put_nowait(pb.ToRouter(updates=codec.encode_updates(UpdateBatch.of(updates))))

    def send_unknown_end(self, request):
        message = codec.encode_updates(UpdateBatch.of([Update(request.id, len(request.output))]))
        message.details[0].end = "paused"
        self._outbox.put_nowait(pb.ToRouter(updates=message))

    def send_uneven_lists(self):
        """A message in which no update can be told from the next, so it costs the stream."""
        self._outbox.put_nowait(pb.ToRouter(updates=pb.Updates(request_ids=bytes(8))))

    async def Connect(self, messages, context):
        self.connections += 1
        self.announce(*self.replicas)
        reader = asyncio.create_task(self._read(messages))
        try:
            while True:
                try:
                    async with asyncio.timeout(0.05):
                        message = await self._outbox.get()
                except TimeoutError:
                    message = pb.ToRouter(loads=pb.Loads(loads=map(self._load, self.replicas)))
                if not self.silent:
                    await context.write(message)
        finally:
            reader.cancel()

    async def FetchTokenizer(self, request, context):
        self.fetches += 1
        for chunk in codec.chunks(self.bundle):
            yield chunk

    async def ClaimRoom(self, claim, context):
        self.claims.append((claim.replica_id, list(claim.tokens)))
        if not self.answers_claims:
            await asyncio.Event().wait()
        return pb.Granted(requests=len(claim.tokens) * self.grants)

    def _answer_probe(self, replica_id, request):
        self.probes.append(replica_id)
        if replica_id in self.broken:
            self.send(request, end=End.FAILED, error="the probe broke")
        else:
            self.send(request, [1] * request.sampling.max_tokens, end=End.LENGTH)

    def _load(self, replica):
        figures = {"running": 0, "waiting": 0, "prefill_tokens": 0, "free_blocks": 1000}
        figures |= self.loads.get(replica.id, {})
        draining = replica.id in self.draining
        return codec.encode_load(Load(replica_id=replica.id, draining=draining, **figures))

    async def _read(self, messages):
        async for message in messages:
            self.messages += 1
            for each in message.submissions:
                requests = codec.decode_submission(each)
                self.requeued |= {request.id for request in requests if each.requeued}
                if each.label == probe.LABEL:
                    self._answer_probe(each.replica_id, *requests)
                else:
                    self.submissions.put_nowait((each.replica_id, requests))
            self.withdrawals += message.withdrawals
            self.aborts += message.aborts
            self.prefills_ended += message.prefills_ended


class RunningRouter:
    def __init__(self, dispatcher, channel):
        self.dispatcher = dispatcher
        self.channel = channel
        self.stub = inference_pb2_grpc.InferenceStub(channel)

    def replicas(self):
        return sum(model.replicas for model in self.dispatcher.models())

    def metric(self, name, model):
        """The sum of a model's series, or None if it has none."""
        values = [
            sample.value
            for family in self.dispatcher.metrics.registry.collect()
            for sample in family.samples
            if sample.name == f"octavo:{name}" and sample.labels["model_name"] == model
        ]
        return sum(values) if values else None


@contextlib.asynccontextmanager
async def running_router(*schedulers, wait=True, heartbeat_timeout=30, channel_options=(), **flags):
    service = ServiceSettings(grpc_port=0, heartbeat_timeout=heartbeat_timeout)
    settings = RouterSettings(**flags)
    dial = DialSettings(scheduler_address=tuple(each.address for each in schedulers))
    fleet = Fleet(service, dial, settings.replica_timeout, settings.expected_models)
    dispatcher = Dispatcher(fleet, None, settings)
    server = GrpcServer(dispatcher, service, settings)
    port = await server.start()
    following = asyncio.gather(fleet.run(), dispatcher.admission.run())
    try:
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", channel_options) as channel:
            router = RunningRouter(dispatcher, channel)
            router.port = port
            if wait:
                await until(lambda: router.replicas() == sum(len(s.replicas) for s in schedulers))
            yield router
    finally:
        await server.stop()
        following.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await following
        dispatcher.close()


@contextlib.asynccontextmanager
async def http_port(router):
    """Serves a running router's HTTP API too, on a free port."""
    settings = router.dispatcher.routing.settings
    server = HttpServer(router.dispatcher, ServiceSettings(port=0), settings)
    port = await server.start()
    try:
        yield port
    finally:
        await server.stop()
