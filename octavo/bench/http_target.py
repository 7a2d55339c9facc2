"""Any server of OpenAI's completions and chat API as a target. Nothing is ever retried."""

import json
from collections.abc import AsyncGenerator, Mapping
from typing import Any

import httpx2

from octavo.batch.server import LOOPBACK_HOSTS, base_url
from octavo.bench.target import Piece
from octavo_core.api.call import Chat, GenerateInput, Usage
from octavo_core.errors import ModelNotFound, OctavoError, RequestFailed, Unavailable

CONNECT_SECONDS = 30.0
MAX_REASON = 200  # characters of a server's own message
UNSPOKEN = ("reasoning_content", "reasoning", "tool_calls")  # tokens, but no part of the reply


class HttpTarget:
    vocab_size: int | None = None

    def __init__(
        self,
        url: str,
        model: str | None = None,
        api_key: str | None = None,
        extra_body: Mapping[str, Any] | None = None,
    ) -> None:
        self._url = base_url(url)
        self.address, self.model = str(self._url.copy_with(userinfo=b"")), model or ""
        self._headers = {b"Content-Type": b"application/json"}
        if api_key:
            if not api_key.isprintable():
                raise OctavoError("An API key holds only printable characters.")
            self._headers[b"Authorization"] = f"Bearer {api_key}".encode()
        self._extra_body = extra_body or {}
        self._tls = httpx2.create_ssl_context()
        # A client for each request in flight: one pool would cost time in proportion to its size,
        # and that time would be charged to the server.
        self._idle: list[httpx2.AsyncClient] = []

    async def open(self) -> None:
        self._idle.append(client := self._client())
        try:
            response = await client.get("/v1/models", timeout=CONNECT_SECONDS)
        except httpx2.HTTPError as error:
            raise Unavailable(f"Cannot reach {self.address} ({type(error).__name__}).") from None
        if response.status_code in (401, 403):
            raise OctavoError(f"{self.address} wants a valid key; give one with --api-key.")
        if self.model:
            return  # servers list paths and aliases, so only a request can tell a wrong name
        try:
            models = response.json()["data"]
            bases = [each for each in models if not each.get("parent")]  # no adapters
            names = [str(m["id"]) for m in bases if m.get("task") not in ("embed", "score")]
        except (ValueError, KeyError, TypeError, AttributeError):
            names = []
        if len(names) != 1:
            listed = ", ".join(names) or "no model that generates at /v1/models"
            raise ModelNotFound(f"{self.address} lists {listed}; name one with --model.")
        [self.model] = names

    async def stream(self, call: GenerateInput) -> AsyncGenerator[Piece, None]:
        route = "/v1/chat/completions" if isinstance(call.prompt, Chat) else "/v1/completions"
        client = self._idle.pop() if self._idle else self._client()
        body, finished = json.dumps(self._body(call)), False
        try:
            async with client.stream("POST", route, content=body) as response:
                if not response.is_success:
                    reason = _reason((await response.aread()).decode(errors="replace"))
                    raise RequestFailed(f"status {response.status_code}: {reason}")
                async for event in httpx2.EventSource(response):
                    if event.data and event.data.strip() != "[DONE]":
                        piece, last = _read_chunk(event.data)
                        finished |= last
                        yield piece
        except httpx2.SSEError:
            raise RequestFailed("the reply is not a stream of server-sent events") from None
        except httpx2.HTTPError as error:
            raise Unavailable(f"the connection failed ({type(error).__name__})") from None
        finally:
            self._idle.append(client)
        if not finished:
            raise RequestFailed("the stream ended with no finish_reason")

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()

    def _client(self) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(
            base_url=self._url,
            headers=self._headers,
            verify=self._tls,
            timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS),
            # Servers close idle connections, and a request that raced one would fail through no
            # fault of theirs.
            limits=httpx2.Limits(max_keepalive_connections=1, keepalive_expiry=1.0),
            trust_env=self._url.host not in LOOPBACK_HOSTS,
        )

    def _body(self, call: GenerateInput) -> dict[str, Any]:
        prompt, params = call.prompt, call.params
        body: dict[str, Any] = {
            "model": self.model,
            "max_tokens": params.max_tokens,
            "temperature": params.temperature,
            "top_k": params.top_k,
            "top_p": params.top_p,
            "ignore_eos": params.ignore_eos or None,
            "cache_salt": call.cache_salt or None,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if isinstance(prompt, Chat):
            body |= {"messages": prompt.messages, "tools": prompt.tools or None}
        else:
            body["prompt"] = prompt
        merged = {**body, **self._extra_body}
        return {name: value for name, value in merged.items() if value is not None}


def _read_chunk(data: str) -> tuple[Piece, bool]:
    """What a chunk holds, and whether it has the finish reason."""
    try:
        chunk = json.loads(data)
        if chunk.get("error"):
            raise RequestFailed(f"error in the stream: {_reason(data)}")
        choice = (chunk.get("choices") or [{}])[0]
        finished = bool(choice.get("finish_reason"))
        if "delta" in choice:
            # Many servers open a chat with an empty chunk, before any token has been computed.
            delta = choice["delta"] or {}
            text = delta.get("content") or ""
            has_tokens = bool(text) or any(map(delta.get, UNSPOKEN))
        else:
            # A token may have no text of its own, as when it is half of a character.
            text = choice.get("text") or ""
            has_tokens = bool(text) or ("text" in choice and not finished)
        usage = _usage(chunk.get("usage"))  # on every chunk, with continuous_usage_stats
        generated = usage.completion_tokens if usage else None
        return Piece(has_tokens, str(text), usage, generated), finished
    except (ValueError, AttributeError, LookupError, TypeError):
        raise RequestFailed("a chunk of the stream is not in OpenAI's form") from None


def _usage(usage: Mapping[str, Any] | None) -> Usage | None:
    if not usage:
        return None
    cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    return Usage(int(usage["prompt_tokens"]), int(usage["completion_tokens"]), int(cached))


def _reason(reply: str) -> str:
    try:
        error = json.loads(reply)["error"]
        reply = str(error["message"] if isinstance(error, dict) else error)
    except (ValueError, KeyError, TypeError):
        pass
    return " ".join(reply.split())[:MAX_REASON]
