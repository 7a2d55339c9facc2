"""Renders made-up replies through a chat template, to see how the model writes them."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

from octavo_core.api.call import Chat
from octavo_core.chat.reply.pattern import common_prefix
from octavo_core.errors import InvalidRequest
from octavo_core.text.template import ChatTemplate

Call = tuple[str, dict[str, Any]]

QUESTION, THOUGHT, ANSWER = "PROBE_QUESTION", "PROBE_THOUGHT", "PROBE_ANSWER"
NAMES = ("probe_first", "probe_second")
IDS = ("probeid_a", "probeid_b")
_THINKING_ON: Mapping[str, Any] = {"enable_thinking": True, "thinking": True}
_THINKING_OFF: Mapping[str, Any] = {"enable_thinking": False, "thinking": False}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thought", "tool_plan")
_PLAIN_PARAMETERS = {
    "type": "object",
    "properties": {"x": {"type": "string", "description": "X."}},
    "required": [],
}


class _Habits(NamedTuple):
    """What a template needs before it renders a call."""

    no_content: str | None = ""
    text_arguments: bool = False
    named_ids: bool = False  # the id is the only place for the name
    empty_reasoning: bool = False


class Prober:
    """A reply is what the template adds to the prompt, short of the first match of `eos`."""

    def __init__(self, template: ChatTemplate, eos: re.Pattern[str]) -> None:
        self._template = template
        self._eos = eos
        functions = [
            {"name": name, "description": "A probe.", "parameters": _PLAIN_PARAMETERS}
            for name in NAMES
        ]
        self._tools = [{"type": "function", "function": each} for each in functions]
        self.prompts = [
            self._render([], variables, tools, is_prompt=True)
            for tools in (self._tools, [])
            for variables in (_THINKING_ON, {}, _THINKING_OFF)
        ]
        if not self.prompts[0]:
            self._tools = []
        prompt = self._render([], _THINKING_ON, self._tools, is_prompt=True)
        self.prompt_tail = prompt.rpartition(QUESTION)[2]
        self._habits = _Habits()
        self._find_habits()

    def history(self, content: str) -> str:
        """The prompt after two earlier replies: some templates cut nothing from the last one."""
        turns = [
            {"role": role, "content": text}
            for reply in (content, ".")
            for role, text in (("assistant", reply), ("user", "?"))
        ]
        return self._render(turns, _THINKING_ON, [], is_prompt=True)

    def turn(self, thought: str = "", answer: str = "", calls: Sequence[Call] = ()) -> str:
        """All that follows the question, or nothing if the template refuses the reply."""
        message: dict[str, Any] = {"role": "assistant", "content": answer}
        if calls:
            message["content"] = answer or self._habits.no_content
            message["tool_calls"] = [self._call(*each) for each in enumerate(calls)]
        if self._habits.empty_reasoning:
            message |= dict.fromkeys(_REASONING_KEYS, "")
        variants = [message]
        if thought:
            parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": answer}]
            keyed = message | dict.fromkeys(_REASONING_KEYS, thought)
            variants = [keyed, message | {"content": parts}, message]
        text = ""
        for variant in variants:
            text = self._render([variant], _THINKING_ON, self._tools).rpartition(QUESTION)[2]
            is_printed_list = "'thinking':" in text or '"thinking":' in text
            if thought in text and not is_printed_list:
                break
        return text

    def reply(self, thought: str = "", answer: str = "", calls: Sequence[Call] = ()) -> str:
        turn = self.turn(thought, answer, calls)
        return self._eos.split(turn[len(self.prompt_in(turn)) :], maxsplit=1)[0]

    def prompt_in(self, turn: str) -> str:
        """As much of the prompt as a turn repeats."""
        prompt = self.prompt_tail
        return prompt if turn.startswith(prompt) else common_prefix(turn, prompt)

    def _find_habits(self) -> None:
        switch = (False, True)
        for reasoning, ids, as_text, no_content in product(switch, switch, switch, ("", None)):
            self._habits = _Habits(no_content, as_text, ids, reasoning)
            text = self.turn(calls=[(NAMES[0], {"x": ANSWER})])
            if NAMES[0] in text and ANSWER in text:
                return
        self._habits = _Habits()

    def _call(self, index: int, call: Call) -> dict[str, Any]:
        name, arguments = call
        text = json.dumps(arguments, ensure_ascii=False)
        return {
            "id": f"functions.{name}:{index}" if self._habits.named_ids else IDS[index],
            "type": "function",
            "function": {
                "name": name,
                "arguments": text if self._habits.text_arguments else arguments,
            },
        }

    def _render(
        self,
        turns: list[Any],
        variables: Mapping[str, Any],
        tools: list[Any],
        is_prompt: bool = False,
    ) -> str:
        messages = [{"role": "user", "content": QUESTION}, *turns]
        # Renderings are compared, so the time of day must not be in them.
        chat = Chat(messages, tools, {**variables, "strftime_now": str}, is_prompt)
        try:
            return self._template.render(chat)
        except InvalidRequest:
            return ""
