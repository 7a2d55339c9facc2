"""Checks that no chat template in a folder loses part of a conversation.

    python scripts/check_prompts.py FOLDER [--conversations 200] [--seed 0]

Each `*.jinja` file renders the same seeded conversations, in which every text is a word of its
own. A prompt must hold every word, unless the request is refused. Exits with 1 if one does not.
"""

import argparse
import json
import random
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from octavo_core.api.call import Chat
from octavo_core.chat.conversation import render
from octavo_core.chat.validation import validate_chat
from octavo_core.errors import InvalidRequest
from octavo_core.text.template import ChatTemplate

SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
ODD_ROLES = ("system", "developer", "user", "assistant", "User", "function", "tool", "critic")
TEXTS = ("{}", "{}", "Please see {} first.", 'Two "lines"\n\tof {} \\ é 字 ', "{} " + "long " * 60)
PROPERTIES = (
    {"type": "string", "description": "A name."},
    {"type": "array", "items": {"type": "integer"}},
    {"anyOf": [{"type": "number"}, {"type": "null"}]},
    {"type": ["string", "null"], "enum": ["a", None]},
    {},
)


class RandomChat:
    """An agent's conversation. Half of them also have messages in odd places."""

    def __init__(self, seed: str) -> None:
        self.words: list[str] = []  # all that must reach the prompt
        self._random = random.Random(seed)
        tools = [self._tool() for _ in range(self._random.choice((0, 1, 3)))]
        messages = [self._message("system")] if self._chance(0.6) else []
        for _ in range(self._random.randint(0, 2)):
            messages += [self._message("user"), *self._calls(), self._message("assistant")]
        messages += [self._message("user"), *self._calls()]
        for _ in range(self._random.choice((0, 0, 1, 3))):
            odd = self._message(self._random.choice(ODD_ROLES))
            messages.insert(self._random.randint(0, len(messages)), odd)
        if is_continued := self._chance(0.1):
            messages.append(self._message("assistant"))
        effort = self._random.choice((None, None, "none", "medium"))
        self.chat = Chat(
            messages, tools, continue_final_message=is_continued, reasoning_effort=effort
        )

    def _chance(self, probability: float) -> bool:
        return self._random.random() < probability

    def _word(self) -> str:
        self.words.append(f"w{len(self.words)}q")
        return self.words[-1]

    def _text(self) -> str:
        return self._random.choice(TEXTS).format(self._word())

    def _message(self, role: str) -> dict[str, Any]:
        message: dict[str, Any] = {"role": role, "content": self._text()}
        if self._chance(0.2):
            texts = message["content"], self._text()
            message["content"] = [{"type": "text", "text": text} for text in texts]
        if role == "assistant" and self._chance(0.3):
            message["reasoning"] = "Templates may drop this."
        return message

    def _tool(self) -> dict[str, Any]:
        function: dict[str, Any] = {"name": self._word()}
        if self._chance(0.8):
            function["description"] = self._text()
        if self._chance(0.8):
            properties = {self._word(): self._random.choice(PROPERTIES) for _ in range(2)}
            function["parameters"] = {"type": "object", "properties": properties}
        return {"type": "function", "function": function}

    def _calls(self) -> list[dict[str, Any]]:
        messages = []
        for _ in range(self._random.choice((0, 0, 1, 2))):
            calls = [self._call() for _ in range(self._random.choice((1, 1, 2, 3)))]
            turn = self._message("assistant") if self._chance(0.3) else {"role": "assistant"}
            messages.append(turn | {"tool_calls": calls})
            messages += [self._message("tool") | {"tool_call_id": call["id"]} for call in calls]
        return messages

    def _call(self) -> dict[str, Any]:
        arguments = json.dumps({self._word(): self._text(), "n": 1}) if self._chance(0.9) else "{}"
        if self._chance(0.1):
            arguments = arguments[:-1]  # cut off
        function = {"name": self._word(), "arguments": arguments}
        return {"id": f"call_{len(self.words)}", "type": "function", "function": function}


def write_calls(calls: Sequence[tuple[str, Any]]) -> str:
    return json.dumps(calls, ensure_ascii=False)


def outcome(template: ChatTemplate, example: RandomChat) -> str:
    try:
        prompt = render(validate_chat(example.chat), template, write_calls).prompt
    except InvalidRequest:
        return "refused"
    return "whole" if all(word in prompt for word in example.words) else "LOST"


def main() -> int:
    parser = argparse.ArgumentParser(description="Check that chat templates lose nothing.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--conversations", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    paths = sorted(options.folder.glob("*.jinja"))
    if not paths:
        parser.error(f"{options.folder} holds no .jinja file")
    examples = [RandomChat(f"{options.seed}/{i}") for i in range(options.conversations)]
    total: Counter[str] = Counter()
    for path in paths:
        template = ChatTemplate({"default": path.read_text("utf-8-sig")}, SPECIAL_TOKENS)
        counts = Counter(outcome(template, each) for each in examples)
        total += counts
        if counts["whole"] < len(examples):
            print(f"{path.stem}: {dict(counts)}")
    print(f"{len(paths)} templates, {len(examples)} conversations each: {dict(total)}")
    return int(total["LOST"] > 0)


if __name__ == "__main__":
    sys.exit(main())
