"""Checks each `*.jinja` chat template in a folder, and exits with 1 if one loses anything.

    python scripts/check_templates.py FOLDER [--conversations 200] [--chunkings 20] [--seed 0]

Prompts: it renders seeded conversations in which every text is a word of its own. A prompt must
hold every word, unless the request is refused.

Replies: it renders reasoning, an answer and two calls, which must be parsed back in random
chunkings and admitted by the grammar, unless tools are refused. That is done with the markers as
special tokens, and again as plain text.
"""

import argparse
import json
import random
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import tokenizers

from octavo_core.api.call import Chat
from octavo_core.api.events import Content, Event, Reasoning, ToolCall, join_events
from octavo_core.api.sampling_params import SamplingParams
from octavo_core.chat.processor import ChatProcessor
from octavo_core.chat.reply.detect import reply_format_of
from octavo_core.chat.reply.pattern import MARKER
from octavo_core.chat.reply.probe import Call, Prober
from octavo_core.chat.reply.processor import ReplyProcessor
from octavo_core.chat.reply.reasoning import reasoning_mode
from octavo_core.chat.validation import validate_chat
from octavo_core.errors import InvalidRequest
from octavo_core.settings.parsers import AUTO_PARSERS
from octavo_core.structured.grammar import grammar_tokenizer, new_matcher
from octavo_core.text.control_tokens import any_of
from octavo_core.text.template import ChatTemplate
from octavo_core.text.tokenizer import Tokenizer

SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
# A template comes without its model's files. These are the usual EOS tokens; any other end of a
# turn stays in the reply.
EOS_TOKENS = (
    *("</s>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|END_OF_TURN_TOKEN|>", "<|return|>"),
    *("<|call|>", "<｜end▁of▁sentence｜>", "[e~[", "<turn|>", "<|tool_response>"),  # noqa: RUF001
)
ODD_ROLES = ("system", "developer", "user", "assistant", "User", "function", "tool", "critic")
TEXTS = ("{}", "{}", "Please see {} first.", 'Two "lines"\n\tof {} \\ é 字 ', "{} " + "long " * 60)
PROPERTIES: tuple[dict[str, Any], ...] = (
    {"type": "string", "description": "A name."},
    {"type": "array", "items": {"type": "integer"}},
    {"anyOf": [{"type": "number"}, {"type": "null"}]},
    {"type": ["string", "null"], "enum": ["a", None]},
    {},
)

THOUGHT = "Is 2 < 3? I should call {both}."
ANSWER = "Let me look: a < b, [1] and {c}."
CALLS: list[Call] = [
    ("edit-file", {"code": 'if a < b:\n    say("it\'s \\d", {1: [é]})', "line": 12, "zip": "10"}),
    ("find_all", {"deep": False, "near": {"at": [1.5, -2], "town": "Tromsø"}, "tags": ["x", "7"]}),
]
# A grammar wants nested values as JSON, where some templates print them as Python does.
PLAIN_CALLS: list[Call] = [
    ("edit-file", {"code": "it's <b>\n", "line": 12, "zip": ""}),
    ("find_all", {"deep": True, "tags": []}),
]


def schema_of(value: object) -> dict[str, Any]:
    if isinstance(value, dict):
        properties = {key: schema_of(each) for key, each in value.items()}
        return {"type": "object", "properties": properties}
    if isinstance(value, list):
        return {"type": "array", "items": schema_of(value[0])}
    return {"type": {str: "string", bool: "boolean", int: "integer"}.get(type(value), "number")}


TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": schema_of(arguments)}}
    for name, arguments in CALLS
]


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


def fake_tokenizer(source: str, special: list[str]) -> Tokenizer:
    """A token for each byte, and some special ones."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([*EOS_TOKENS, *special])
    settings = {
        "templates": {"default": source},
        "special_tokens": SPECIAL_TOKENS,
        "split_special_tokens": False,
    }
    return Tokenizer(f"{json.dumps(settings)}\n{backend.to_str()}".encode())


class TemplateCheck:
    """With `special`, each marker in its replies is a special token."""

    def __init__(self, source: str, special: bool) -> None:
        template = ChatTemplate({"default": source}, SPECIAL_TOKENS)
        self._prober = prober = Prober(template, any_of(EOS_TOKENS))
        first, second = (MARKER.findall(prober.turn(THOUGHT, calls=[call])) for call in CALLS)
        markers = {*MARKER.findall(prober.turn(THOUGHT, ANSWER)), *set(first).intersection(second)}
        self._tokenizer = fake_tokenizer(source, sorted(markers) if special else [])
        self._eos_ids = tuple(self._tokenizer.encode("".join(EOS_TOKENS)))
        self._format = reply_format_of(self._tokenizer, self._eos_ids, AUTO_PARSERS)
        self.renders_calls = "Tromsø" in prober.turn(calls=CALLS[1:])
        self.is_refused = not self._format.calls

    def prompt_outcome(self, example: RandomChat) -> str:
        try:
            prompt = ChatProcessor(example.chat, self._tokenizer, self._format).prompt
        except InvalidRequest:
            return "refused"
        return "whole" if all(word in prompt for word in example.words) else "LOST"

    def reply_faults(self, chance: random.Random, chunkings: int) -> Iterator[str]:
        for thought in (THOUGHT, ""):
            yield from self._read_back(thought, ANSWER, [], chance, chunkings)
        if self.is_refused or not self.renders_calls:
            return
        count = 2 if "Tromsø" in self._prober.reply(calls=CALLS) else 1  # in one turn
        for calls in (CALLS[:count], CALLS[-count:]):
            for thought, answer in ((THOUGHT, ""), ("", ""), ("", ANSWER)):
                yield from self._read_back(thought, answer, calls, chance, chunkings)
        for thought in (THOUGHT, ""):
            prompt, text = self._exchange(thought, "", PLAIN_CALLS[:count])
            if not self._admits(prompt, text):
                yield f'the grammar of "required" does not admit {text!r}'

    def _read_back(
        self, thought: str, answer: str, calls: list[Call], chance: random.Random, chunkings: int
    ) -> Iterator[str]:
        prompt, text = self._exchange(thought, answer, calls)
        reasoning = self._format.reasoning
        if reasoning and answer and text.startswith(reasoning.openings[0] + answer):
            thought, answer = answer, ""  # the template counts text beside a call as reasoning
        # A template may leave out reasoning, or one of text and calls where it is given both.
        shown = [call for call in calls if call[0] in text or not answer]
        wanted = (*(each if each in text else "" for each in (thought, answer)), shown)
        for _ in range(chunkings):
            cuts = sorted(chance.choices(range(len(text) + 1), k=chance.randint(0, len(text))))
            chunks = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
            if (got := self._parse(prompt, chunks)) != wanted:
                yield f"{text!r} is read as {got}"
                return

    def _exchange(self, thought: str, answer: str, calls: list[Call]) -> tuple[str, str]:
        """The end of a prompt, and the reply that goes with it."""
        prober, reasoning = self._prober, self._format.reasoning
        prompt = prober.prompt_in(prober.turn(thought, answer, calls))
        text = prober.reply(thought, answer, calls)
        is_open = reasoning_mode(reasoning, prompt) == "open"
        if thought and text.lstrip().startswith(thought) and not is_open:
            return prober.prompt_tail, text  # only the prompt has the opening
        if reasoning and is_open and reasoning.closings[0].strip() not in text:
            return prompt, thought + reasoning.closings[0] + text  # an earlier turn has no closing
        return prompt, text

    def _processor(self, prompt: str, choice: Any) -> ReplyProcessor:
        tools = [] if self.is_refused else TOOLS
        chat = Chat([{"role": "user", "content": "?"}], tools, tool_choice=choice)
        return ReplyProcessor(
            self._format, validate_chat(chat), self._tokenizer, prompt, "", is_structured=False
        )

    def _parse(self, prompt: str, chunks: list[str]) -> tuple[object, ...]:
        events: list[Event] = [Content("".join(chunks))]
        if new_parser := self._processor(prompt, "auto").new_parser:
            parser = new_parser()
            events = [event for chunk in chunks for event in parser.feed(chunk)]
            events = join_events([*events, *parser.feed("", last=True)])
        texts = [
            "".join(each.text for each in events if isinstance(each, kind)).strip()
            for kind in (Reasoning, Content)
        ]
        calls = [
            (each.name, json.loads(each.arguments) if each.complete else each.arguments)
            for each in events
            if isinstance(each, ToolCall)
        ]
        return *texts, calls

    def _admits(self, prompt: str, text: str) -> bool:
        processor, tokenizer = self._processor(prompt, "required"), self._tokenizer
        grammar = processor.tool_grammar(SamplingParams())
        assert grammar
        parts = [{"name": "answer", "lark_grammar": grammar.params.lark_grammar}]
        parts = [{"lark_grammar": frame}, *parts] if (frame := processor.frame()) else parts
        vocabulary = grammar_tokenizer(tokenizer, tokenizer.vocab_size, self._eos_ids)
        matcher = new_matcher(vocabulary, json.dumps({"grammars": parts}))
        ids = tokenizer.encode(text.rstrip())
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()


def reply_outcome(checks: list[TemplateCheck], options: argparse.Namespace) -> str:
    chance = random.Random(options.seed)
    for check in checks:
        if fault := next(check.reply_faults(chance, options.chunkings), None):
            return f"WRONG: {fault}"
    if not checks[0].renders_calls:
        return "renders no calls"
    return "refused" if any(check.is_refused for check in checks) else "whole"


def main() -> int:
    parser = argparse.ArgumentParser(description="Check that chat templates lose nothing.")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--conversations", type=int, default=200)
    parser.add_argument("--chunkings", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    paths = sorted(options.folder.glob("*.jinja"))
    if not paths:
        parser.error(f"{options.folder} holds no .jinja file")
    examples = [RandomChat(f"{options.seed}/{i}") for i in range(options.conversations)]
    prompts: Counter[str] = Counter()
    replies: Counter[str] = Counter()
    for path in paths:
        checks = [TemplateCheck(path.read_text("utf-8-sig"), special) for special in (True, False)]
        counts = Counter(map(checks[0].prompt_outcome, examples))
        outcome = reply_outcome(checks, options)
        print(f"{path.stem}: prompts {dict(counts)}; replies: {outcome}")
        prompts += counts
        replies[outcome.partition(":")[0]] += 1
    print(f"{len(paths)} templates. Prompts: {dict(prompts)}. Replies: {dict(replies)}.")
    return int(prompts["LOST"] + replies["WRONG"] > 0)


if __name__ == "__main__":
    sys.exit(main())
