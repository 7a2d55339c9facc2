"""The public gRPC port: `octavo.v1.Inference`, with standard health and reflection."""

import contextlib
import logging
from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc_health.v1 import health
from grpc_reflection.v1alpha import reflection

from octavo_core.api.notices import NameList, notice_headers
from octavo_core.errors import OctavoError, RequestFailed
from octavo_core.frontend import grpc_codec
from octavo_core.frontend.input_processor import Prepared, tokenize
from octavo_core.pb import inference_pb2 as pb
from octavo_core.pb import inference_pb2_grpc
from octavo_core.runtime import rpc
from octavo_core.runtime.health import add_health
from octavo_core.settings.router import RouterSettings
from octavo_core.settings.service import ROUTER_PORTS, ServiceSettings
from router.dispatch import Dispatcher
from router.keys import bearer_key
from router.threads import output_size

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[Any, Any]

INFERENCE = pb.DESCRIPTOR.services_by_name["Inference"].full_name
FLUSH_SECONDS = 3.0  # for the last messages of drained streams
# The longest prompt fits even at four bytes a character.
MAX_REQUEST_BYTES = 32 << 20
# A larger request is decoded in a thread, and so is a reply with more logprobs encoded.
SMALL_REQUEST_BYTES = 16 << 10
FEW_LOGPROBS = 32
_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    # Pings find a client that vanished without a word, whose requests would otherwise stay open.
    ("grpc.keepalive_time_ms", 60_000),
    # Silent and idle connections give their places back. A client's next call reconnects.
    ("grpc.server_handshake_timeout_ms", 20_000),
    ("grpc.max_connection_idle_ms", 300_000),
]


class InferenceServicer:
    def __init__(self, dispatcher: Dispatcher, tool_call_parser: str) -> None:
        self._dispatcher = dispatcher
        self._tool_call_parser = tool_call_parser

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        # A coroutine that writes, not a generator: gRPC cancels it when the client goes or the
        # deadline passes, whereas a generator it would leave to the garbage collector.
        dispatcher = self._dispatcher
        async with self._answering(context) as tenant:
            if request.HasField("chat") and (size := request.ByteSize()) > SMALL_REQUEST_BYTES:
                given = await dispatcher.offload(
                    grpc_codec.decode_input, request, tenant, size=size
                )
            else:
                given = grpc_codec.decode_input(request, tenant)
            async with (
                dispatcher.prepare(given) as call,
                contextlib.aclosing(dispatcher.generate(call)) as deltas,
            ):
                await _send_notices(context, call.prepared)
                async for delta in deltas:
                    if len(delta.logprobs) + len(delta.prompt_logprobs) > FEW_LOGPROBS:
                        size = output_size(delta)
                        response = await dispatcher.offload(
                            grpc_codec.encode_delta, delta, size=size
                        )
                    else:
                        response = grpc_codec.encode_delta(delta)
                    try:
                        await context.write(response)
                    except (grpc.aio.BaseError, grpc.aio.InternalError):
                        return  # the client has gone

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with self._answering(context):
            model_spec, tokenizer = await self._dispatcher.resolve(request.model)

            def answer() -> pb.TokenizeResponse:
                prompt = grpc_codec.decode_prompt(request)
                ids = tokenize(prompt, model_spec, tokenizer, self._tool_call_parser)
                return pb.TokenizeResponse(
                    token_ids=ids.tolist(), max_model_len=model_spec.max_model_len
                )

            with self._dispatcher.admitted(1):
                return await self._dispatcher.offload(answer, size=request.ByteSize())

    async def ListModels(self, _: pb.ListModelsRequest, context: Context) -> pb.ListModelsResponse:
        async with self._answering(context):
            return pb.ListModelsResponse(
                models=[
                    pb.Model(
                        name=model_spec.name,
                        identity=model_spec.identity,
                        max_model_len=model_spec.max_model_len,
                        vocab_size=model_spec.vocab_size,
                        replicas=replicas,
                    )
                    for model_spec, replicas in self._dispatcher.models()
                ]
            )

    @contextlib.asynccontextmanager
    async def _answering(self, context: Context) -> AsyncIterator[str]:
        """Check the API key, yield its tenant, and turn any error into the call's status."""
        try:
            yield self._dispatcher.authenticate(_bearer(context))
        except OctavoError as error:
            await context.abort(*grpc_codec.status_of(error))
        except Exception as error:
            # gRPC would send the exception's own text, which might quote the prompt.
            log.exception("A gRPC call failed unexpectedly.")
            failure = RequestFailed(f"The router failed ({type(error).__name__}); see its log.")
            await context.abort(*grpc_codec.status_of(failure))


async def _send_notices(context: Context, prepared: Prepared) -> None:
    if prepared.ignored_fields or prepared.dropped_keywords:
        names = NameList(prepared.ignored_fields), NameList(prepared.dropped_keywords)
        with contextlib.suppress(grpc.aio.BaseError, grpc.aio.InternalError):  # the client has gone
            await context.send_initial_metadata(tuple(notice_headers(*names).items()))


def _bearer(context: Context) -> str | None:
    for name, value in context.invocation_metadata() or ():
        if name == "authorization" and isinstance(value, str):
            return bearer_key(value)
    return None


class GrpcServer:
    def __init__(
        self, dispatcher: Dispatcher, service: ServiceSettings, router: RouterSettings
    ) -> None:
        self._address = service.host, service.ports(ROUTER_PORTS).grpc
        self._tls = router.ssl_certfile, router.ssl_keyfile
        limit = ("grpc.max_allowed_incoming_connections", router.max_grpc_connections)
        self._shared = dispatcher.process.shares_ports
        sharing = ("grpc.so_reuseport", int(self._shared))
        self._server = server = rpc.new_server(options=[*_OPTIONS, limit, sharing])
        servicer = InferenceServicer(dispatcher, router.tool_call_parser)
        inference_pb2_grpc.add_InferenceServicer_to_server(servicer, server)
        add_health(server, lambda: dispatcher.ready, INFERENCE, ready=lambda: dispatcher.connected)
        names = (INFERENCE, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, server)

    async def start(self) -> int:
        """Start listening and return the port."""
        port = rpc.listen(self._server, *self._address, *self._tls, shared=self._shared)
        await self._server.start()
        return port

    async def stop(self) -> None:
        await self._server.stop(FLUSH_SECONDS)
