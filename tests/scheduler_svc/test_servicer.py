"""The scheduler's gRPC port, in this process."""

import asyncio
import hashlib
from dataclasses import replace

import grpc
import pytest

from octavo_core.pb import internal_pb2 as pb
from octavo_core.pb.internal_pb2_grpc import SchedulerStub
from octavo_core.protocol import codec
from octavo_core.protocol.version import PROTOCOL_VERSION
from octavo_core.runtime import rpc
from octavo_core.settings.scheduler import PlannerSettings
from octavo_core.settings.service import ServiceSettings
from scheduler_svc.scheduler import Scheduler
from scheduler_svc.servicer import Servicer
from tests.support.fake_engine import fake_spec

SETTINGS = ServiceSettings(internal_token="token-of-the-fleet", heartbeat_timeout=60)
METHODS = list(pb.DESCRIPTOR.services_by_name["Scheduler"].methods)


@pytest.fixture
async def channel():
    server = rpc.new_server()
    scheduler = Scheduler(SETTINGS, PlannerSettings(), None)
    Servicer(scheduler, SETTINGS).add_to(server)
    port = rpc.listen(server, "127.0.0.1", 0)
    await server.start()
    async with rpc.dial_scheduler(f"127.0.0.1:{port}", SETTINGS) as dialled:
        yield dialled
    await server.stop(None)


@pytest.mark.parametrize("token", [None, "token-of-another"])
@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)
async def test_every_method_of_the_protocol_needs_the_token(channel, method, token):
    metadata = rpc.token_metadata(replace(SETTINGS, internal_token=token))
    path = f"/{method.containing_service.full_name}/{method.name}"
    call = channel.unary_stream(path)(b"", metadata=metadata)
    assert await asyncio.wait_for(call.code(), 60) == grpc.StatusCode.UNAUTHENTICATED


@pytest.mark.parametrize("version", [1, PROTOCOL_VERSION + 1])
async def test_every_call_of_another_version_is_refused_and_logged_once(channel, caplog, version):
    sentence = f"protocol {PROTOCOL_VERSION} and its caller speaks protocol {version}"
    for method in METHODS:
        start = channel.unary_stream(f"/octavo.internal.v{version}.Scheduler/{method.name}")
        assert await start(b"").code() == grpc.StatusCode.UNAUTHENTICATED
        call = start(b"", metadata=rpc.token_metadata(SETTINGS))
        assert await call.code() == grpc.StatusCode.FAILED_PRECONDITION
        assert sentence in await call.details()
    assert caplog.text.count(sentence) == 1


async def test_an_internal_message_may_pass_grpcs_default_size_limit(channel):
    bundle, spec = bytes(5 << 20), fake_spec()
    digest = hashlib.sha256(bundle).hexdigest()
    spec = replace(spec, model=replace(spec.model, tokenizer_digest=digest))
    stub, metadata = SchedulerStub(channel), rpc.token_metadata(SETTINGS)
    worker = stub.Attach(metadata=metadata)
    await worker.write(pb.FromWorker(tokenizer=pb.Chunk(data=bundle)))
    await worker.write(pb.FromWorker(replica=codec.encode_replica(spec)))
    await worker.initial_metadata()
    chunks = stub.FetchTokenizer(pb.TokenizerDigest(digest=digest), metadata=metadata)
    assert b"".join([chunk.data async for chunk in chunks]) == bundle
