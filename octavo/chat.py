"""`octavo chat`: a conversation with a running server, in the terminal."""

import sys
from contextlib import closing, suppress
from importlib import import_module

from octavo.client import DEFAULT_ADDRESS, Client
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
    with Client(address, api_key=api_key, tls=tls, ca_file=ca_file) as client:
        model = _choose_model(client, model)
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
                    turns = _take_turn(client, model, opening, asked, params)
                except OctavoError as error:
                    if not interactive:
                        raise
                    _note(f"error: {error}")


def _choose_model(client: Client, wanted: str) -> str:
    names = sorted({model.name for model in client.models()})
    if not names:
        raise ModelNotFound(f"The server at {client.address} has not loaded a model yet.")
    if wanted in names or (not wanted and len(names) == 1):
        return wanted or names[0]
    raise ModelNotFound(f"Choose one of this server's models with --model: {', '.join(names)}.")


def _read(prompt: str) -> str:
    try:
        return input(prompt).strip()
    except (EOFError, KeyboardInterrupt):
        if prompt:
            print()
        return "/quit"


def _take_turn(
    client: Client, model: str, opening: History, turns: History, params: SamplingParams | None
) -> History:
    """Add the reply to the turns, forgetting the oldest of them if the context is full."""
    while True:
        try:
            reply = _stream_reply(client, model, opening + turns, params)
        except ContextTooLong:
            if len(turns) == 1:
                raise
            turns = turns[2:]
            _note("(The context is full, so the oldest exchange is forgotten.)")
        else:
            return [*turns, {"role": "assistant", "content": reply}]


def _stream_reply(
    client: Client, model: str, messages: History, params: SamplingParams | None
) -> str:
    pieces, finish_reason = [], None
    stream = client.chat_stream(messages, params, model=model)
    try:
        with suppress(KeyboardInterrupt), closing(stream):
            for delta in stream:
                pieces.append(delta.text)
                finish_reason = delta.finish_reason
                print(delta.text, end="", flush=True)
    finally:
        if pieces:
            print(flush=True)
    if finish_reason == "length":
        _note("(The reply reached its limit of tokens.)")
    return "".join(pieces)


def _note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
