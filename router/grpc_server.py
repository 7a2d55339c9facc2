"""The public gRPC port: `octavo.v1.Inference`, with standard health and reflection."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote

import grpc
from google.protobuf.message import DecodeError, Message
from grpc_health.v1 import health
from grpc_reflection.v1alpha import reflection

from octavo_core.api import checks
from octavo_core.api.call import Delta
from octavo_core.api.limits import MAX_LABEL_CHARS, MAX_REQUEST_BYTES
from octavo_core.api.notices import NameList, notice_headers
from octavo_core.errors import InvalidRequest, OctavoError, RequestFailed
from octavo_core.frontend import grpc_codec, grpc_pooling, grpc_size
from octavo_core.pb import inference_pb2 as pb
from octavo_core.protocol.adapters import identity_with
from octavo_core.runtime import rpc
from octavo_core.runtime.health import add_health
from octavo_core.settings.router import RouterSettings
from octavo_core.settings.service import ROUTER_PORTS, ServiceSettings
from router.admission.bodies import OpenBody
from router.admission.exchange import Exchange
from router.admission.failures import FailureLog, drop_tracebacks_soon
from router.admission.reply_memory import PACKED_VALUE_BYTES, HeldReply, encoded_size
from router.admission.uploads import Uploads
from router.api.token_query import TokenQuery, answer_query
from router.dispatch import Dispatcher
from router.keys import bearer_key, check_may_change_adapters
from router.routing.pool import ServedModel
from router.threads import output_size

M = TypeVar("M", bound=Message)
Context = grpc.aio.ServicerContext[Any, Any]

INFERENCE = pb.DESCRIPTOR.services_by_name["Inference"].full_name
FLUSH_SECONDS = 3.0  # for the last messages of drained streams
# A larger request is decoded in a thread, and so is a reply with more logprobs encoded.
SMALL_REQUEST_BYTES = 16 << 10
FEW_LOGPROBS = 32
_RECORDED = ("Generate", "Embed", "Rerank")
_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    # Left to itself, gRPC widens its window until it takes in whole requests that nobody has read.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 1 << 20),
    # Pings find a client that vanished without a word, whose requests would otherwise stay open.
    ("grpc.keepalive_time_ms", 60_000),
    # Silent and idle connections give their places back. A client's next call reconnects.
    ("grpc.server_handshake_timeout_ms", 20_000),
    ("grpc.max_connection_idle_ms", 300_000),
]


class Unreadable(OctavoError):
    """gRPC does not tell a handler whether it refused the message, or the client left."""


class RouteNotFound(OctavoError):
    """The call is to a method that the server does not have."""


class InferenceServicer:
    """Each method reads its own request, as if from a stream, which on the wire is the same.

    So a key is checked before its message is read, and a message that is too large or malformed is
    counted like any other refusal.
    """

    def __init__(self, dispatcher: Dispatcher, tool_call_parser: str) -> None:
        self._dispatcher = dispatcher
        self._admission = dispatcher.admission
        self._tool_call_parser = tool_call_parser
        self._uploads = Uploads()

    def handlers(self) -> dict[str, "grpc.RpcMethodHandler[Any, Any]"]:
        streamed, unary = (
            grpc.stream_stream_rpc_method_handler,
            grpc.stream_unary_rpc_method_handler,
        )
        return {
            "Generate": streamed(self.Generate, None, pb.GenerateResponse.SerializeToString),
            "Embed": unary(self.Embed, None, pb.EmbedResponse.SerializeToString),
            "Rerank": unary(self.Rerank, None, pb.RerankResponse.SerializeToString),
            "Tokenize": unary(self.Tokenize, None, pb.TokenizeResponse.SerializeToString),
            "ListModels": unary(self.ListModels, None, pb.ListModelsResponse.SerializeToString),
            "LoadLoraAdapter": unary(self.LoadLoraAdapter, None, pb.Model.SerializeToString),
            "UnloadLoraAdapter": unary(
                self.UnloadLoraAdapter, None, pb.UnloadLoraAdapterResponse.SerializeToString
            ),
        }

    async def Generate(self, _: object, context: Context) -> None:
        # A coroutine that writes, not a generator: gRPC cancels it when the client goes or the
        # deadline passes, whereas a generator it would leave to the garbage collector.
        dispatcher = self._dispatcher
        async with self._answering(context, "Generate", pb.GenerateRequest) as (exchange, request):
            self._begin(exchange, request.request_id)
            tenant, size = exchange.key.tenant, _size_of(exchange)
            if request.HasField("chat") and size > SMALL_REQUEST_BYTES:
                given = await dispatcher.offload(
                    grpc_codec.decode_input, request, size=size, tenant=tenant
                )
            else:
                given = grpc_codec.decode_input(request)
            async with (
                dispatcher.hold_reply(exchange) as reply,
                dispatcher.prepare(given, exchange) as call,
                contextlib.aclosing(dispatcher.generate(call)) as deltas,
            ):
                reply.calls.append(call.usage)
                prepared = call.prepared
                await _send_notices(context, prepared.ignored_fields, prepared.dropped_keywords)
                async for delta in deltas:
                    try:
                        if len(delta.logprobs) + len(delta.prompt_logprobs) > FEW_LOGPROBS:
                            await self._write_large(context, reply, delta)
                        else:
                            await context.write(grpc_codec.encode_delta(delta))
                    except (grpc.aio.BaseError, grpc.aio.InternalError):
                        break  # the client has gone
            if not exchange.answered:
                self._admission.failures.record(exchange, asyncio.CancelledError())

    async def _write_large(self, context: Context, reply: HeldReply, delta: Delta) -> None:
        size = encoded_size(delta)
        offload = partial(self._dispatcher.offload, size=output_size(delta), tenant=reply.tenant)
        response = await reply.encode(size, partial(offload, grpc_codec.encode_delta, delta))
        # Left to a first write that never ends, these would keep any status from being sent.
        with contextlib.suppress(grpc.aio.UsageError):  # they have been sent
            await context.send_initial_metadata(())
        # gRPC keeps a message until the client has read it or has gone.
        await reply.hand_over(size, partial(context.write, response))

    async def Embed(self, _: object, context: Context) -> pb.EmbedResponse:
        async with self._answering(context, "Embed", pb.EmbedRequest) as (exchange, request):
            self._begin(exchange, request.request_id)
            given = grpc_pooling.decode_embed(request)
            await _send_notices(context, ["priority"] * exchange.key.overrules(given.priority))
            encode = partial(grpc_pooling.encode_embeddings, exchange.request_id)
            return await self._dispatcher.pool(given, exchange, encode, PACKED_VALUE_BYTES)

    async def Rerank(self, _: object, context: Context) -> pb.RerankResponse:
        async with self._answering(context, "Rerank", pb.RerankRequest) as (exchange, request):
            self._begin(exchange, request.request_id)
            given = grpc_pooling.decode_rerank(request)
            await _send_notices(context, ["priority"] * exchange.key.overrules(given.priority))
            encode = partial(grpc_pooling.encode_ranking, exchange.request_id, request.top_n)
            with checks.aliased({"queries[0]": "query", "input": "documents"}):
                return await self._dispatcher.pool(given, exchange, encode)

    def _begin(self, exchange: Exchange, request_id: str) -> None:
        """For a call that runs a model. Raises `RateLimited`."""
        exchange.request_id = request_id or exchange.request_id
        self._admission.usage.count_request(exchange, generates=True)

    async def Tokenize(self, _: object, context: Context) -> pb.TokenizeResponse:
        async with self._answering(context, "Tokenize", pb.TokenizeRequest) as (exchange, request):
            self._admission.usage.count_request(exchange, generates=False)
            name = checks.text("model", request.model, MAX_LABEL_CHARS)
            model = await self._dispatcher.resolve(name, exchange)

            def query() -> TokenQuery[pb.TokenizeResponse]:
                reply = partial(pb.TokenizeResponse, max_model_len=model.model_spec.max_model_len)
                prompt = grpc_codec.decode_prompt(request)
                return TokenQuery(prompt, lambda ids: reply(token_ids=ids.tolist()))

            size, parser = _size_of(exchange), self._tool_call_parser
            with self._admission.holding(exchange.key, 1):
                return await answer_query(self._dispatcher, exchange, model, query, size, parser)

    async def ListModels(self, _: object, context: Context) -> pb.ListModelsResponse:
        async with self._answering(context, "ListModels", pb.ListModelsRequest):
            served = *self._dispatcher.models(), *self._dispatcher.adapters()
            return pb.ListModelsResponse(models=map(_encode_model, served))

    async def LoadLoraAdapter(self, _: object, context: Context) -> pb.Model:
        kind = pb.LoadLoraAdapterRequest
        async with self._answering(context, "LoadLoraAdapter", kind) as (exchange, request):
            check_may_change_adapters(exchange.key)
            loaded = await self._dispatcher.adapter_loader.load(
                request.lora_name,
                request.lora_path,
                request.base_model_name,
                inplace=request.load_inplace,
                caller=exchange.key.name,
            )
            return _encode_model(loaded)

    async def UnloadLoraAdapter(self, _: object, context: Context) -> pb.UnloadLoraAdapterResponse:
        kind = pb.UnloadLoraAdapterRequest
        async with self._answering(context, "UnloadLoraAdapter", kind) as (exchange, request):
            check_may_change_adapters(exchange.key)
            loader = self._dispatcher.adapter_loader
            await loader.unload(request.lora_name, caller=exchange.key.name)
            return pb.UnloadLoraAdapterResponse()

    @contextlib.asynccontextmanager
    async def _answering(
        self, context: Context, method: str, kind: type[M]
    ) -> AsyncIterator[tuple[Exchange, M]]:
        """Check the API key, read the request, and turn any error into the call's status."""
        exchange = Exchange(route=method, request_id=secrets.token_hex(8))
        header = partial(_metadata, context)
        recording = self._dispatcher.recorder.recording(exchange, header)
        with recording if method in _RECORDED else contextlib.nullcontext():
            try:
                secret = bearer_key(header("authorization") or "")
                exchange.key = self._admission.keyring.find(secret)
                with OpenBody(self._admission.bodies, exchange.key) as body:
                    exchange.body = body
                    request = await self._read(context, kind, body, exchange)
                    exchange.stages.enter("parse")
                    yield exchange, request
                if exchange.rate_headers:
                    context.set_trailing_metadata(tuple(exchange.rate_headers.items()))
            except BaseException as error:
                self._admission.failures.record(exchange, error)
                if not isinstance(error, Exception) or context.done():  # as a refused upload is
                    raise
                await _abort(context, exchange, error)

    async def _read(self, context: Context, kind: type[M], body: OpenBody, exchange: Exchange) -> M:
        async def refuse(error: Exception) -> None:
            self._admission.failures.record(exchange, error)
            await _abort(context, exchange, error)

        tenant = exchange.key.tenant
        data = await self._uploads.receive(tenant, context.read, refuse)
        if not isinstance(data, bytes):
            reason = f"it was larger than {MAX_REQUEST_BYTES} bytes, or the client left first"
            raise Unreadable(f"No request arrived: {reason}.")
        body.grow(size := len(data))
        try:
            if size > grpc_size.SAFE_BYTES:
                check = partial(grpc_size.check_size, data, kind)
                await self._dispatcher.offload(check, size=size, tenant=tenant)
            return kind.FromString(data)
        except DecodeError:
            raise InvalidRequest("request", f"is not a valid {kind.DESCRIPTOR.name}") from None


def _size_of(exchange: Exchange) -> int:
    """Of the request as it arrived. `ByteSize` would serialise it again."""
    assert exchange.body
    return exchange.body.size


def _encode_model(served: ServedModel) -> pb.Model:
    model_spec = served.model_spec
    return pb.Model(
        name=served.name,
        identity=identity_with(model_spec.identity, served.adapter),
        max_model_len=model_spec.max_model_len,
        vocab_size=model_spec.vocab_size,
        replicas=served.replicas,
        parent=model_spec.name if served.adapter else "",
        task=model_spec.task.value,
        max_images=served.max_images,
    )


async def _abort(context: Context, exchange: Exchange, error: Exception) -> None:
    code, details, trailers = grpc_codec.status_of(_shown(error))
    try:
        await context.abort(code, details, (*trailers, *_error_trailers(exchange)))
    except BaseException as aborted:  # which the call keeps
        drop_tracebacks_soon(aborted)
        raise


def _shown(error: Exception) -> OctavoError:
    """gRPC would send any other exception's own text, which might quote the prompt."""
    if isinstance(error, OctavoError):
        return error
    return RequestFailed(f"The router failed ({type(error).__name__}); see its log.")


class _UnknownMethods(grpc.GenericRpcHandler):
    """Asked last. It leaves the answer, UNIMPLEMENTED, to gRPC."""

    def __init__(self, failures: FailureLog) -> None:
        self._failures = failures

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> None:
        # Tools try the newer version of reflection first.
        if not handler_call_details.method.startswith("/grpc.reflection."):
            self._failures.record(Exchange(route="another method"), RouteNotFound())


async def _send_notices(
    context: Context, ignored: Sequence[str], dropped: Sequence[str] = ()
) -> None:
    if ignored or dropped:
        names = NameList(ignored), NameList(dropped)
        with contextlib.suppress(grpc.aio.BaseError, grpc.aio.InternalError):  # the client has gone
            await context.send_initial_metadata(tuple(notice_headers(*names).items()))


def _error_trailers(exchange: Exchange) -> list[tuple[str, str]]:
    """A call that fails has no receipt to tell its id."""
    request_id = quote(exchange.request_id[:MAX_LABEL_CHARS])[:MAX_LABEL_CHARS]
    return [("x-request-id", request_id), *exchange.rate_headers.items()]


def _metadata(context: Context, wanted: str) -> str | None:
    for name, value in context.invocation_metadata() or ():
        if name == wanted and isinstance(value, str):
            return value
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
        inference = grpc.method_handlers_generic_handler(INFERENCE, servicer.handlers())
        server.add_generic_rpc_handlers([inference])
        add_health(server, lambda: dispatcher.ready, INFERENCE, ready=lambda: dispatcher.connected)
        names = (INFERENCE, health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(names, server)
        server.add_generic_rpc_handlers([_UnknownMethods(dispatcher.admission.failures)])

    async def start(self) -> int:
        """Start listening and return the port."""
        port = rpc.listen(self._server, *self._address, *self._tls, shared=self._shared)
        await self._server.start()
        return port

    async def stop(self) -> None:
        await self._server.stop(FLUSH_SECONDS)
