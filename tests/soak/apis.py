"""Sends a case through each of a router's APIs, and holds its reply to ending exactly once."""

import asyncio
import json
from collections import Counter, defaultdict
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from dataclasses import asdict, dataclass, field

import httpx2

from octavo import AsyncClient, Receipt
from octavo_core import errors
from tests.soak.cases import TOOL, Case
from tests.support.services import PATIENCE

GRPC, STREAMED, UNSTREAMED = "gRPC", "streamed HTTP", "unstreamed HTTP"
RESPONSES, MESSAGES = "the Responses API", "the Messages API"
PAUSE_SECONDS = 1.0
# By OpenAI's `code`, or else Anthropic's `type`, which does not tell a rate from a full queue.
_ERRORS = {
    "overloaded": errors.Overloaded,
    "rate_limit_error": errors.Overloaded,
    "rate_limit_exceeded": errors.RateLimited,
    "unavailable": errors.Unavailable,
    "overloaded_error": errors.Unavailable,
    "model_not_found": errors.ModelNotFound,
    "not_found_error": errors.ModelNotFound,
}


def apis_for(case: Case) -> list[str]:
    if case.kind in ("embed", "rerank"):
        return [GRPC, UNSTREAMED]
    others = [RESPONSES, MESSAGES] if case.is_chat and case.kind != "logprobs" else []
    return [GRPC, STREAMED, UNSTREAMED, *others]


@dataclass
class Call:
    """One sending of a case, and what has come back so far."""

    case: Case
    key: str
    salt: str
    manner: str = "reads"
    got: dict[str, str] = field(default_factory=lambda: defaultdict(str))  # by choice and field
    ended: set[int] = field(default_factory=set)
    receipts: list[Receipt] = field(default_factory=list)

    @property
    def leaves(self) -> bool:
        return self.manner in ("cancels", "stops reading")

    def add(self, index: int, ends: object = False, **fields: str | None) -> None:
        if index in self.ended:
            raise AssertionError("a message came after its choice had ended")
        for name, piece in fields.items():
            if piece:
                self.got[f"{name} {index}"] += piece
        if ends:
            self.ended.add(index)


class Clients:
    """Of one router."""

    def __init__(self, grpc_address: str, http_url: str, keys: list[str]) -> None:
        self.grpc = {key: AsyncClient(grpc_address, api_key=key) for key in keys}
        few = httpx2.Limits(max_keepalive_connections=4)  # idle ones count among the descriptors
        self._http = httpx2.AsyncClient(
            base_url=http_url, timeout=None, limits=few, trust_env=False
        )

    async def close(self) -> None:
        for client in self.grpc.values():
            await client.close()
        await self._http.aclose()

    async def reconnect(self) -> None:
        """Wait out gRPC's pause between attempts, after the router has been away."""
        for client in self.grpc.values():
            await until_served(client)

    async def send(self, call: Call, api: str) -> None:
        if call.case.kind in ("embed", "rerank"):
            values = await (self._pool_by_grpc if api == GRPC else self._pool_by_http)(call)
            call.add(0, ends=True, values=repr(values))
        else:
            others = {GRPC: self._generate, RESPONSES: self._respond, MESSAGES: self._message}
            await (others[api](call) if api in others else self._complete(call, api == STREAMED))
        if not call.leaves and call.ended != set(range(call.case.params.n or 1)):
            raise AssertionError("the reply closed before every choice had ended")

    async def _generate(self, call: Call) -> None:
        case, client = call.case, self.grpc[call.key]
        if case.is_chat:
            stream = client.chat_stream(case.messages, case.params, **case.tools, **_options(call))
        else:
            stream = client.generate_stream(case.prompt, case.params, **_options(call))
        pauses = call.manner in ("pauses", "stops reading")
        async with aclosing(stream):
            async for delta in stream:
                call.add(
                    delta.index,
                    delta.finish_reason,
                    text=delta.text,
                    logprobs="".join(map(repr, delta.logprobs)),
                    calls="".join(each.name + each.arguments for each in delta.tool_calls),
                )
                call.receipts += [delta.receipt] if delta.receipt else []
                if pauses:
                    pauses = await asyncio.sleep(PAUSE_SECONDS, False)
                if call.leaves:
                    return

    async def _complete(self, call: Call, stream: bool) -> None:
        case, body = call.case, _sampling(call.case) | call.case.tools | {"stream": stream}
        for grammar, name in (("regex", "regex"), ("choice", "choice"), ("json_schema", "json")):
            if grammar in body:
                body["structured_outputs"] = {name: body.pop(grammar)}
        if "logprobs" in body:
            body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
        body |= {"messages": case.messages} if case.is_chat else {"prompt": case.prompt}
        async for event in self._post(call, "chat/" * case.is_chat + "completions", body):
            for choice in event["choices"]:
                said = choice.get("delta") or choice.get("message") or {}
                functions = [each["function"] for each in said.get("tool_calls") or ()]
                call.add(
                    choice["index"],
                    choice["finish_reason"],
                    text=choice.get("text") or said.get("content"),
                    logprobs="".join(map(repr, (choice.get("logprobs") or {}).get("content", ()))),
                    calls="".join(f.get("name", "") + f.get("arguments", "") for f in functions),
                )

    async def _respond(self, call: Call) -> None:
        case, body = call.case, _sampling(call.case)
        parts = [{"type": "input_image", "image_url": case.image}] if case.image else []
        parts.append({"type": "input_text", "text": case.prompt})
        body |= {"input": [{"role": "user", "content": parts}], "stream": True}
        body["max_output_tokens"] = body.pop("max_tokens")
        if case.tools:
            body["tools"] = [{"type": "function", **TOOL}]
            body["tool_choice"] = {"type": "function", "name": TOOL["name"]}
        async for event in self._post(call, "responses", body):
            kind = event["type"].removeprefix("response.")
            name = {"output_text.delta": "text", "function_call_arguments.delta": "calls"}.get(kind)
            call.add(
                0, kind in ("completed", "incomplete"), **{name: event["delta"]} if name else {}
            )

    async def _message(self, call: Call) -> None:
        case, body = call.case, _sampling(call.case)
        source = {"type": "base64", "media_type": "image/png", "data": case.image.partition(",")[2]}
        parts = [{"type": "image", "source": source}] if case.image else []
        parts.append({"type": "text", "text": case.prompt})
        body |= {"messages": [{"role": "user", "content": parts}], "stream": True}
        if case.tools:
            body["tools"] = [{"name": TOOL["name"], "input_schema": TOOL["parameters"]}]
            body["tool_choice"] = {"type": "tool", "name": TOOL["name"]}
        async for event in self._post(call, "messages", body):
            delta, ends = event.get("delta", {}), event["type"] == "message_stop"
            call.add(0, ends, text=delta.get("text"), calls=delta.get("partial_json"))

    async def _pool_by_grpc(self, call: Call) -> list:
        case, client = call.case, self.grpc[call.key]
        if case.kind == "rerank":
            return await client.rerank(case.prompt, case.texts, **_options(call))
        return [each.outputs for each in await client.embed(case.texts, **_options(call))]

    async def _pool_by_http(self, call: Call) -> list:
        case = call.case
        path, body, name = "embeddings", {"input": case.texts}, "data"
        if case.kind == "rerank":
            path, body, name = "rerank", {"query": case.prompt, "documents": case.texts}, "results"
        [reply] = [each async for each in self._post(call, path, body)]
        return reply[name]

    async def _post(self, call: Call, path: str, body: dict) -> AsyncIterator[dict]:
        """The events of a stream, or the one body."""
        request = {"json": body | _options(call), "headers": {"x-api-key": call.key}}
        async with self._http.stream("POST", f"/v1/{path}", **request) as reply:
            if reply.status_code != 200 or not body.get("stream"):
                yield _unless_error(json.loads(await reply.aread()))
                return
            async for line in reply.aiter_lines():
                if line.startswith("data: {"):
                    yield _unless_error(json.loads(line[6:]))


async def until_served(client: AsyncClient) -> None:
    async with asyncio.timeout(PATIENCE):
        while True:
            with suppress(errors.Unavailable):
                await client.models()
                return
            await asyncio.sleep(0.1)


def count_receipt(receipt: Receipt, events: Counter[str]) -> None:
    events.update(migrations=receipt.migrations, preemptions=receipt.preemptions)
    events["accepted drafts"] += receipt.accepted_tokens
    events["rejected drafts"] += receipt.drafted_tokens - receipt.accepted_tokens
    events["restores"] += bool(receipt.restored_tokens)
    if receipt.transferred_tokens:
        events["pulls"] += receipt.route_reason == "pull"
        events["moves with KV"] += bool(receipt.migrations)


def _options(call: Call) -> dict:
    return {"model": call.case.model, "priority": call.case.priority, "cache_salt": call.salt}


def _sampling(case: Case) -> dict:
    return {name: value for name, value in asdict(case.params).items() if value is not None}


def _unless_error(event: dict) -> dict:
    if error := event.get("error") or (event.get("type") == "error" and event):
        kind = _ERRORS.get(error.get("code") or error["type"], errors.RequestFailed)
        raise kind(error["message"])
    return event
