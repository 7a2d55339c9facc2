"""`octavo chat`: a conversation with a running server, in the terminal.

Replies are read with asyncio, where Ctrl-C cancels a task. In the blocking client it may strike
while gRPC holds a lock, and the next reply would then never come.
"""

import asyncio
import sys
from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing, suppress
from importlib import import_module

from octavo.client import DEFAULT_ADDRESS, AsyncClient
from octavo_core.api.call import Delta
from octavo_core.api.sampling_params import SamplingParams
from octavo_core.errors import ContextTooLong, ModelNotFound, OctavoError

History = list[dict[str, str]]

_HELP = "Ctrl-C stops a reply, /clear starts afresh, /quit or Ctrl-D leaves."


def run_chat(
    address: str = DEFAULT_ADDRESS,
    *,
    model: str = "",
    system: str | None = None,
    params: SamplingParams | None = None,
    api_key: str | None = None,
    tls: bool = False,
    ca_file: str | None = None,
) -> None:
    """Talk until the input ends. Replies go to standard output and all else to standard error."""

    async def connect() -> AsyncClient:
        return AsyncClient(address, api_key=api_key, tls=tls, ca_file=ca_file)

    with asyncio.Runner() as loop, ExitStack() as stack:
        client = loop.run(connect())
        stack.callback(lambda: loop.run(client.close()))
        model = loop.run(_choose_model(client, model))
        if interactive := sys.stdin.isatty():
            with suppress(ImportError):
                import_module("readline")  # gives input() line editing and history
            _note(f"Chatting with {model}. {_HELP}")
        opening: History = [{"role": "system", "content": system}] if system else []
        turns: History = []
        while (line := _read("> " if interactive else "")) not in ("/quit", "/exit"):
            if line == "/clear":
                turns = []
            elif line:
                try:
                    asked = [*turns, {"role": "user", "content": line}]
                    turns = _take_turn(loop, client, model, opening, asked, params)
                except OctavoError as error:
                    if not interactive:
                        raise
                    _note(f"error: {error}")


async def _choose_model(client: AsyncClient, wanted: str) -> str:
    models = await client.models()
    names = sorted({model.name for model in models})
    bases = {model.name for model in models if not model.parent}
    if not names:
        raise ModelNotFound(f"The server at {client.address} has not loaded a model yet.")
    if wanted in names or (not wanted and len(bases) == 1):
        return wanted or bases.pop()
    raise ModelNotFound(f"Choose one of this server's models with --model: {', '.join(names)}.")


def _read(prompt: str) -> str:
    try:
        return input(prompt).strip()
    except (EOFError, KeyboardInterrupt):
        if prompt:
            print()
        return "/quit"


def _take_turn(
    loop: asyncio.Runner,
    client: AsyncClient,
    model: str,
    opening: History,
    turns: History,
    params: SamplingParams | None,
) -> History:
    """Add the reply to the turns, forgetting the oldest of them if the context is full."""
    while True:
        try:
            reply = _stream_reply(loop, client.chat_stream(opening + turns, params, model=model))
        except ContextTooLong:
            if len(turns) == 1:
                raise
            turns = turns[2:]
            _note("(The context is full, so the oldest exchange is forgotten.)")
        else:
            return [*turns, {"role": "assistant", "content": reply}]


def _stream_reply(loop: asyncio.Runner, stream: AsyncGenerator[Delta, None]) -> str:
    pieces, finish_reason = [], None

    async def show() -> None:
        nonlocal finish_reason
        async with aclosing(stream):
            async for delta in stream:
                pieces.append(delta.text)
                finish_reason = delta.finish_reason
                print(delta.text, end="", flush=True)

    try:
        with suppress(KeyboardInterrupt):
            loop.run(show())
    finally:
        if pieces:
            print(flush=True)
    if finish_reason == "length":
        _note("(The reply reached its limit of tokens.)")
    return "".join(pieces)


def _note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
