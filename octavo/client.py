"""`Client` and `AsyncClient`: a server's gRPC API in Octavo's own types and errors."""

import logging
import os
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

import grpc

from octavo.blocking_call import BlockingCall, deferred_interrupt, interrupt_handler
from octavo.results import (
    EmbeddingOutput,
    EmbeddingRequestOutput,
    ModelInfo,
    RequestOutput,
    RerankResult,
    TimedOut,
    join_request,
)
from octavo_core.api.call import Chat, Delta, GenerateInput, ImagePrompt, Prompt, tool_choice_of
from octavo_core.api.notices import NOTICE_HEADERS
from octavo_core.api.pooling import PoolingInput, fields_of
from octavo_core.api.pooling_params import PoolingParams
from octavo_core.api.sampling_params import SamplingParams
from octavo_core.errors import InvalidRequest, OctavoError, Unauthenticated, Unavailable
from octavo_core.frontend import grpc_codec, grpc_pooling
from octavo_core.pb import inference_pb2 as pb
from octavo_core.pb.inference_pb2_grpc import InferenceStub
from octavo_core.runtime.rpc import CHANNEL_OPTIONS, read_pem

logger = logging.getLogger(__name__)

DEFAULT_ADDRESS = "127.0.0.1:50051"

Messages = Sequence[Mapping[str, Any]]
Texts = str | Sequence[str | Sequence[int]]  # one, or a list of texts or of token ids


class CallOptions(TypedDict, total=False):
    model: str  # in place of the client's
    timeout: float | None  # the same
    priority: int
    cache_salt: str
    request_id: str


class ChatOptions(CallOptions, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    chat_template_kwargs: Mapping[str, Any] | None
    add_generation_prompt: bool
    continue_final_message: bool
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool
    documents: Sequence[Mapping[str, Any]] | None
    reasoning_effort: str | None


class _BaseClient:
    """All that the two clients have in common, which is all but the waiting."""

    _grpc: Any  # the module that makes the channel

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        model: str = "",
        api_key: str | None = None,
        tls: bool = False,
        ca_file: str | Path | None = None,
        timeout: float | None = None,
    ) -> None:
        """Nothing is sent until the first call. `ca_file` implies `tls`.

        `timeout` is in seconds and covers a whole call, the last token of a stream included.
        """
        if address.startswith(("http://", "https://")):
            raise InvalidRequest("address", f"must be a gRPC HOST:PORT such as {DEFAULT_ADDRESS}")
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise Unauthenticated("An API key holds only printable ASCII characters.")
        self.address = address
        self._model, self._timeout = model, timeout
        self._metadata = (("authorization", f"Bearer {api_key}"),) if api_key else ()
        self._credentials = None
        if tls or ca_file:
            roots = read_pem(str(ca_file)) if ca_file else None
            self._credentials = grpc.ssl_channel_credentials(roots)
        self._channel: Any = None
        self._inference: Any = None

    @property
    def _stub(self) -> Any:
        # Opened on first use, since an asyncio channel belongs to the loop that makes it.
        if self._channel is None:
            options = list(CHANNEL_OPTIONS)
            if self.address.startswith(("127.", "localhost:", "[::1]")):
                options.append(("grpc.enable_http_proxy", 0))  # gRPC would proxy even these
            if self._credentials:
                channel = self._grpc.secure_channel(self.address, self._credentials, options)
            else:
                channel = self._grpc.insecure_channel(self.address, options)
            self._inference = InferenceStub(channel)
            self._channel = channel
        return self._inference

    def _input(
        self, prompt: Prompt, params: SamplingParams | None, options: CallOptions
    ) -> GenerateInput:
        known = ChatOptions if isinstance(prompt, Chat) else CallOptions
        shared = self._call_fields(options, known.__optional_keys__, SamplingParams)
        params = SamplingParams() if params is None else params
        return GenerateInput(prompt=prompt, params=params, **shared)

    def _call_fields(
        self, options: CallOptions, known: frozenset[str], params_type: type
    ) -> dict[str, Any]:
        if unknown := options.keys() - known:
            advice = f"see {params_type.__name__}"
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}; {advice}")
        return {
            "model": options.get("model", self._model),
            "priority": options.get("priority", 0),
            "cache_salt": options.get("cache_salt", ""),
            "request_id": options.get("request_id", ""),
        }

    def _pooling_input(
        self, texts: Texts, params: PoolingParams | None, options: CallOptions
    ) -> PoolingInput:
        shared = self._call_fields(options, CallOptions.__optional_keys__, PoolingParams)
        listed = [texts] if isinstance(texts, str) else texts
        return PoolingInput(texts=listed, **fields_of(params), **shared)

    def _embed(self, texts: Texts, params: PoolingParams | None, options: CallOptions) -> Any:
        request = grpc_pooling.encode_embed(self._pooling_input(texts, params, options))
        return self._send("Embed", request, options)

    def _rerank(
        self,
        query: str,
        documents: Sequence[str],
        top_n: int,
        params: PoolingParams | None,
        options: CallOptions,
    ) -> Any:
        given = replace(self._pooling_input(documents, params, options), queries=[query])
        return self._send("Rerank", grpc_pooling.encode_rerank(given, top_n), options)

    def _send(self, method: str, request: object, options: CallOptions) -> Any:
        return self._start(getattr(self._stub, method), request, options)

    def _start(self, method: Any, request: object, options: CallOptions) -> Any:
        timeout = options.get("timeout", self._timeout)
        return method(request, timeout=timeout, metadata=self._metadata)

    def _tokenize(self, prompt: str | Messages, options: ChatOptions) -> Any:
        given = prompt if isinstance(prompt, str) else _chat(prompt, options)
        request = grpc_codec.encode_tokenize(given, self._input(given, None, options).model)
        return self._send("Tokenize", request, options)

    @contextmanager
    def _own_errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise self._explain(error) from None

    def _explain(self, error: Any) -> OctavoError:
        code, details, trailers = error.code(), error.details() or "", error.trailing_metadata()
        trailers = list(trailers or ())
        if code is grpc.StatusCode.DEADLINE_EXCEEDED:
            return TimedOut(f"The call to {self.address} did not end within its timeout.")
        # A status without Octavo's trailer comes from gRPC itself.
        if all(key != grpc_codec.ERROR_KEY for key, _ in trailers):
            if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.UNIMPLEMENTED):
                advice = "check the address and TLS, or start one with `octavo serve MODEL`"
                lost = Unavailable(f"No Octavo server answers at {self.address}; {advice}.")
                lost.add_note(f"gRPC says: {details}")
                return lost
            if code is grpc.StatusCode.CANCELLED:  # a stopping server's answer to its last calls
                return Unavailable(f"The call to {self.address} was cut off by a shutdown.")
            if code is grpc.StatusCode.RESOURCE_EXHAUSTED and "larger than max" in details:
                return InvalidRequest("request", details)
        return grpc_codec.error_of(code, details, trailers)


def _chat(messages: Messages, options: ChatOptions) -> Chat:
    return Chat(
        messages,
        options.get("tools") or (),
        options.get("chat_template_kwargs") or {},
        options.get("add_generation_prompt", True),
        options.get("continue_final_message", False),
        tool_choice_of(options.get("tool_choice")),
        options.get("parallel_tool_calls", True),
        options.get("documents") or (),
        options.get("reasoning_effort"),
    )


def _log_notices(metadata: Iterable[tuple[str, str]]) -> None:
    for key, names in metadata:
        if key in NOTICE_HEADERS:
            logger.warning("The server says that these had no effect: %s.", names)


def _joined(given: GenerateInput, deltas: Iterable[Delta]) -> RequestOutput:
    choices: list[list[Delta]] = [[] for _ in range(given.params.n or 1)]
    for delta in deltas:
        choices[delta.index].append(delta)
    return join_request(
        choices,
        request_id=given.request_id,
        prompt=given.prompt,
        prompt_token_ids=None
        if isinstance(given.prompt, str | Chat | ImagePrompt)
        else [*map(int, given.prompt)],
        params=given.params,
    )


def _embeddings(response: pb.EmbedResponse) -> list[EmbeddingRequestOutput]:
    outputs = (EmbeddingOutput(each.values[:]) for each in response.embeddings)
    return [EmbeddingRequestOutput(response.request_id, output) for output in outputs]


def _ranking(response: pb.RerankResponse) -> list[RerankResult]:
    return [RerankResult(each.index, each.relevance_score) for each in response.results]


def _model(message: pb.Model) -> ModelInfo:
    model: ModelInfo = grpc_codec.decode_as(ModelInfo, message)
    return model if model.task else replace(model, task="generate")  # an older server sends none


def _models(response: pb.ListModelsResponse) -> list[ModelInfo]:
    return list(map(_model, response.models))


class Client(_BaseClient):
    """Calls an Octavo server. Threads may share one.

    Leaving a stream, by `break` or by `close()`, stops its work on the server.
    """

    _grpc = grpc

    def generate(
        self,
        prompt: str | Sequence[int],
        sampling_params: SamplingParams | None = None,
        **options: Unpack[CallOptions],
    ) -> RequestOutput:
        given = self._input(prompt, sampling_params, options)
        return _joined(given, list(self._stream(given, options)))

    def generate_stream(
        self,
        prompt: str | Sequence[int],
        sampling_params: SamplingParams | None = None,
        **options: Unpack[CallOptions],
    ) -> Generator[Delta, None, None]:
        return self._stream(self._input(prompt, sampling_params, options), options)

    def chat(
        self,
        messages: Messages,
        sampling_params: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> RequestOutput:
        given = self._input(_chat(messages, options), sampling_params, options)
        return _joined(given, list(self._stream(given, options)))

    def chat_stream(
        self,
        messages: Messages,
        sampling_params: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> Generator[Delta, None, None]:
        return self._stream(
            self._input(_chat(messages, options), sampling_params, options), options
        )

    def embed(
        self,
        texts: Texts,
        pooling_params: PoolingParams | None = None,
        **options: Unpack[CallOptions],
    ) -> list[EmbeddingRequestOutput]:
        """One embedding for each text, in order."""
        with self._own_errors():
            return _embeddings(self._embed(texts, pooling_params, options))

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        pooling_params: PoolingParams | None = None,
        *,
        top_n: int = 0,
        **options: Unpack[CallOptions],
    ) -> list[RerankResult]:
        """The best `top_n` documents, or all of them, best first."""
        with self._own_errors():
            return _ranking(self._rerank(query, documents, top_n, pooling_params, options))

    def tokenize(self, prompt: str | Messages, **options: Unpack[ChatOptions]) -> list[int]:
        """The ids that `generate` would run for this text, or `chat` for these messages."""
        with self._own_errors():
            return list(self._tokenize(prompt, options).token_ids)

    def models(self) -> list[ModelInfo]:
        with self._own_errors():
            return _models(self._send("ListModels", pb.ListModelsRequest(), {}))

    def load_lora_adapter(
        self,
        lora_name: str,
        lora_path: str | Path,
        *,
        base_model_name: str = "",
        load_inplace: bool = False,
    ) -> ModelInfo:
        """Serve an adapter under this name. The path is the workers'. It needs an admin's key."""
        request = grpc_codec.encode_load_adapter(
            lora_name, os.fspath(lora_path), base_model_name, load_inplace
        )
        with self._own_errors():
            loaded = self._send("LoadLoraAdapter", request, {})
        return _model(loaded)

    def unload_lora_adapter(self, lora_name: str) -> None:
        with self._own_errors():
            self._send("UnloadLoraAdapter", grpc_codec.encode_unload_adapter(lora_name), {})

    def close(self) -> None:
        channel, self._channel = self._channel, None
        if channel is not None:
            with deferred_interrupt():
                channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _send(self, method: str, request: object, options: CallOptions) -> Any:
        if interrupt_handler() is None:  # a future can be cancelled, but costs gRPC a new thread
            return super()._send(method, request, options)
        with closing(BlockingCall()) as call:
            call.start(lambda: self._start(getattr(self._stub, method).future, request, options))
            return call.wait(lambda future: future.result())

    def _stream(self, given: GenerateInput, options: CallOptions) -> Generator[Delta, None, None]:
        request = grpc_codec.encode_input(given)
        with closing(BlockingCall()) as call, self._own_errors():
            call.start(lambda: self._start(self._stub.Generate, request, options))
            while (response := call.wait(lambda responses: next(responses, None))) is not None:
                yield grpc_codec.decode_delta(response)
            _log_notices(call.wait(lambda responses: responses.initial_metadata()))


class AsyncClient(_BaseClient):
    """`Client` for asyncio. The tasks of one event loop may share one."""

    _grpc = grpc.aio

    async def generate(
        self,
        prompt: str | Sequence[int],
        sampling_params: SamplingParams | None = None,
        **options: Unpack[CallOptions],
    ) -> RequestOutput:
        given = self._input(prompt, sampling_params, options)
        return _joined(given, [delta async for delta in self._stream(given, options)])

    def generate_stream(
        self,
        prompt: str | Sequence[int],
        sampling_params: SamplingParams | None = None,
        **options: Unpack[CallOptions],
    ) -> AsyncGenerator[Delta, None]:
        return self._stream(self._input(prompt, sampling_params, options), options)

    async def chat(
        self,
        messages: Messages,
        sampling_params: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> RequestOutput:
        given = self._input(_chat(messages, options), sampling_params, options)
        return _joined(given, [delta async for delta in self._stream(given, options)])

    def chat_stream(
        self,
        messages: Messages,
        sampling_params: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncGenerator[Delta, None]:
        return self._stream(
            self._input(_chat(messages, options), sampling_params, options), options
        )

    async def embed(
        self,
        texts: Texts,
        pooling_params: PoolingParams | None = None,
        **options: Unpack[CallOptions],
    ) -> list[EmbeddingRequestOutput]:
        with self._own_errors():
            return _embeddings(await self._embed(texts, pooling_params, options))

    async def rerank(
        self,
        query: str,
        documents: Sequence[str],
        pooling_params: PoolingParams | None = None,
        *,
        top_n: int = 0,
        **options: Unpack[CallOptions],
    ) -> list[RerankResult]:
        with self._own_errors():
            return _ranking(await self._rerank(query, documents, top_n, pooling_params, options))

    async def tokenize(self, prompt: str | Messages, **options: Unpack[ChatOptions]) -> list[int]:
        with self._own_errors():
            return list((await self._tokenize(prompt, options)).token_ids)

    async def models(self) -> list[ModelInfo]:
        with self._own_errors():
            return _models(await self._send("ListModels", pb.ListModelsRequest(), {}))

    async def load_lora_adapter(
        self,
        lora_name: str,
        lora_path: str | Path,
        *,
        base_model_name: str = "",
        load_inplace: bool = False,
    ) -> ModelInfo:
        request = grpc_codec.encode_load_adapter(
            lora_name, os.fspath(lora_path), base_model_name, load_inplace
        )
        with self._own_errors():
            loaded = await self._send("LoadLoraAdapter", request, {})
        return _model(loaded)

    async def unload_lora_adapter(self, lora_name: str) -> None:
        with self._own_errors():
            await self._send("UnloadLoraAdapter", grpc_codec.encode_unload_adapter(lora_name), {})

    async def close(self) -> None:
        channel, self._channel = self._channel, None
        if channel is not None:
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _stream(
        self, given: GenerateInput, options: CallOptions
    ) -> AsyncGenerator[Delta, None]:
        responses = self._send("Generate", grpc_codec.encode_input(given), options)
        try:
            with self._own_errors():
                while (response := await responses.read()) is not grpc.aio.EOF:
                    yield grpc_codec.decode_delta(response)
                _log_notices(await responses.initial_metadata())
        finally:
            responses.cancel()
