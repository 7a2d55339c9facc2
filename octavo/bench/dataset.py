"""Prompts from a JSONL file, in the layouts that such files are passed around in.

The whole file is checked before anything is sent: a benchmark that skipped a bad line would be
measuring some other workload.
"""

import random
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from octavo.batch.lines import BadLine, parse_object, read_lines
from octavo.bench.workload import Conversation, Prompt, Span, Turn
from octavo_core.api.call import Chat
from octavo_core.errors import OctavoError

PROMPT_KEYS = ("prompt_token_ids", "prompt", "messages", "turns", "conversations")
LENGTH_KEYS = ("max_completion_tokens", "max_tokens", "output_tokens", "output_len")
SHAREGPT_ROLES = {"human": "user", "user": "user", "system": "system"}


def read_dataset(
    path: Path, count: int | None, outputs: Span, *, override: bool, seed: int
) -> list[Conversation]:
    """The first `count` lines, or all. `outputs` is for lines that give no length, or for all."""
    lengths = random.Random(seed)
    conversations: list[Conversation] = []
    try:
        if path.exists() and not path.is_file():
            raise OctavoError(f"--dataset must be a regular file, and {path} is not.")
        for line in islice(read_lines(path), count):
            body = _body(parse_object(line.text))
            own = None if override else _length(body)
            turns = [Turn(each, own or lengths.randint(*outputs)) for each in _prompts(body)]
            conversations.append(turns)
    except BadLine as error:
        raise OctavoError(f"{path}, line {line.number}: {error}.") from None
    except OSError as error:
        raise OctavoError(f"Cannot read {path} ({error.strerror}).") from None
    if not conversations:
        raise OctavoError(f"{path} holds no requests.")
    if count and len(conversations) < count:
        raise OctavoError(f"--num-requests is {count}, but {path} holds {len(conversations)}.")
    return conversations


def _body(line: dict[str, Any]) -> dict[str, Any]:
    """A line of a batch file keeps its request one level down. Tables write null for no value."""
    body = line["body"] if isinstance(line.get("body"), dict) else line
    return {key.strip().lower(): value for key, value in body.items() if value not in (None, "")}


def _length(body: dict[str, Any]) -> int | None:
    key = next((key for key in LENGTH_KEYS if key in body), None)
    if key is None:
        return None
    value = body[key]
    # Data frames and spreadsheets write 128 as 128.0 or "128".
    if isinstance(value, str) and value.strip().isdecimal() and len(value) < 12:
        value = int(value)
    if type(value) not in (int, float) or not 1 <= value < 2**31 or value != int(value):
        raise BadLine(f"{key} must be a whole number, at least 1")
    return int(value)


def _prompts(body: dict[str, Any]) -> list[Prompt]:
    key = next((key for key in PROMPT_KEYS if key in body), None)
    if key is None:
        raise BadLine(f"it needs one of {', '.join(PROMPT_KEYS)}")
    value = body[key]
    if key == "prompt" and isinstance(value, str):
        return [value]
    if key in ("prompt", "prompt_token_ids") and _is_list(value, int):
        return [value]
    if key in ("prompt", "messages") and _is_list(value, dict):
        if not all(isinstance(message.get("role"), str) for message in value):
            raise BadLine("every message needs a role")
        return [Chat(value, body["tools"] if _is_list(body.get("tools"), dict) else ())]
    if key == "turns" and _is_list(value, str):
        return [Chat([{"role": "user", "content": each}]) for each in value]
    if key == "conversations" and _is_list(value, dict) and (chats := list(_sharegpt(value))):
        return list(chats)
    wanted = {
        "prompt_token_ids": "a list of token ids",
        "prompt": "one text, or a list of token ids",
        "messages": "a list of messages",
        "turns": "a list of texts",
        "conversations": "a list of messages with one from the user",
    }
    raise BadLine(f"{key} must be {wanted[key]}")


def _is_list(value: object, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(type(each) is kind for each in value)


def _sharegpt(messages: list[dict[str, Any]]) -> Iterator[Chat]:
    """A turn for each of the user's messages. The server's replies replace the recorded ones."""
    pending = []
    for message in messages:
        speaker, content = message.get("from"), message.get("value")
        if not isinstance(speaker, str) or not isinstance(content, str):
            raise BadLine("every message in conversations needs the texts from and value")
        if role := SHAREGPT_ROLES.get(speaker.lower()):
            pending.append({"role": role, "content": content})
        if role == "user":
            yield Chat(pending)
            pending = []
