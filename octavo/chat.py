"""`octavo chat`: a conversation with a running server, in the terminal.

Replies are read with asyncio, where Ctrl-C cancels a task.
"""

import asyncio
import re
import sys
from collections.abc import AsyncGenerator, Sequence
from contextlib import ExitStack, aclosing, suppress
from importlib import import_module
from typing import Any

from octavo.chat_images import read_image, typed_path
from octavo.client import DEFAULT_ADDRESS, AsyncClient
from octavo.results import ModelInfo
from octavo_core.api.call import Delta
from octavo_core.api.limits import MAX_PROMPT_IMAGE_BYTES
from octavo_core.api.sampling_params import SamplingParams
from octavo_core.errors import (
    ContextTooLong,
    InvalidRequest,
    ModelNotFound,
    OctavoError,
    Unauthenticated,
)

History = list[dict[str, Any]]

_HELP = "Ctrl-C stops a reply, /clear starts afresh, /quit or Ctrl-D leaves."
_IMAGE_HELP = " /image PATH adds an image to the next message."


def run_chat(
    address: str = DEFAULT_ADDRESS,
    *,
    model: str = "",
    system: str | None = None,
    params: SamplingParams | None = None,
    images: Sequence[str] = (),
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
        chosen = loop.run(_choose_model(client, model))
        conversation = _Conversation(loop, client, chosen, system, params)
        for path in images:
            conversation.attach(path)
        if interactive := sys.stdin.isatty():
            with suppress(ImportError):
                import_module("readline")  # gives input() line editing and history
            _note(f"Chatting with {chosen.name}. {_HELP}{_IMAGE_HELP * bool(chosen.max_images)}")
        while (line := _read("> " if interactive else "")) not in ("/quit", "/exit"):
            try:
                conversation.take(line)
            except OctavoError as error:
                if not interactive:
                    raise
                _note(f"error: {error}")


class _Conversation:
    def __init__(
        self,
        loop: asyncio.Runner,
        client: AsyncClient,
        model: ModelInfo,
        system: str | None,
        params: SamplingParams | None,
    ) -> None:
        self._loop, self._client, self._model, self._params = loop, client, model, params
        self._opening: History = [{"role": "system", "content": system}] if system else []
        self._turns: History = []
        self._attached: list[tuple[str, bytes]] = []  # for the next message, each with its path

    def take(self, line: str) -> None:
        if line == "/clear":
            self._turns, self._attached = [], []
        elif line == "/image":
            raise InvalidRequest("/image", "needs the path of a file after it")
        elif command := re.fullmatch(r"/image\s+(.+)", line):
            self.attach(path := typed_path(command[1]))
            _note(f"({path} goes with the next message.)")
        elif line:
            self._say(line)

    def attach(self, path: str) -> None:
        name, most = self._model.name, self._model.max_images
        if len(self._attached) >= most:
            limit = f"at most {most} images at once" if most else "no images"
            raise InvalidRequest(path, f"{name} takes {limit}")
        self._attached.append((path, read_image(path)))

    def _say(self, text: str) -> None:
        """A message that is refused takes its images with it, so a broken one fails only once."""
        attached, self._attached = self._attached, []
        parts = [{"type": "image", "image": data} for _, data in attached]
        content = [*parts, {"type": "text", "text": text}] if parts else text
        turns = [*self._turns, {"role": "user", "content": content}]
        while len(turns) > 1 and not self._has_room_for_images(turns):
            turns = turns[2:]
            _note("(There are too many images, so the oldest exchange is forgotten.)")
        try:
            self._turns = self._answered(turns)
        except InvalidRequest as error:
            part = re.search(r"\.content\[(\d+)\]", error.field)
            if part and int(part[1]) < len(attached):
                raise InvalidRequest(attached[int(part[1])][0], error.reason) from None
            raise
        except OctavoError:
            self._attached = attached  # they are not at fault
            raise

    def _has_room_for_images(self, turns: History) -> bool:
        contents = (turn["content"] for turn in turns if isinstance(turn["content"], list))
        sizes = [len(part["image"]) for parts in contents for part in parts if "image" in part]
        return len(sizes) <= self._model.max_images and sum(sizes) <= MAX_PROMPT_IMAGE_BYTES

    def _answered(self, turns: History) -> History:
        """Add the reply to the turns, forgetting the oldest of them if the context is full."""
        while True:
            messages, model = self._opening + turns, self._model.name
            try:
                stream = self._client.chat_stream(messages, self._params, model=model)
                return [*turns, {"role": "assistant", "content": _stream_reply(self._loop, stream)}]
            except ContextTooLong:
                if len(turns) == 1:
                    raise
                turns = turns[2:]
                _note("(The context is full, so the oldest exchange is forgotten.)")


async def _choose_model(client: AsyncClient, wanted: str) -> ModelInfo:
    try:
        served = await client.models()
    except Unauthenticated:
        raise Unauthenticated(f"The server at {client.address} needs a valid --api-key.") from None
    models = [model for model in served if model.task == "generate"]
    if served and not models:
        raise ModelNotFound(f"The server at {client.address} has no model that generates text.")
    names = sorted({model.name for model in models})
    bases = {model.name for model in models if not model.parent}
    if not names:
        raise ModelNotFound(f"The server at {client.address} has not loaded a model yet.")
    if wanted in names or (not wanted and len(bases) == 1):
        name = wanted or bases.pop()
        return next(model for model in models if model.name == name)
    raise ModelNotFound(
        f"Choose one of this server's chat models with --model: {', '.join(names)}."
    )


def _read(prompt: str) -> str:
    try:
        return input(prompt).strip()
    except (EOFError, KeyboardInterrupt):
        if prompt:
            print()
        return "/quit"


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
