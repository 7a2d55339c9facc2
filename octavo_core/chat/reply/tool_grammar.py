"""Grammars that make a model call its tools, or keep its calls to their schemas.

They write calls in the model's own format. It then writes what it was trained to write, decides
for itself how many calls to make, and is read by the same parser as when it is free.
"""

from collections.abc import Mapping
from typing import Any

from octavo_core.chat.reply.argument_grammar import KeyedGrammar, json_rule, standalone
from octavo_core.chat.reply.format import CallSyntax, JsonObjects, KeyedArguments, ReplyFormat
from octavo_core.chat.reply.lark import BLANKS, Rules, either
from octavo_core.chat.reply.pattern import MARKER, NAME, Pattern, before_holes, can_fill, words
from octavo_core.chat.reply.schema import Schema
from octavo_core.structured.grammar import quoted
from octavo_core.structured.json_schema import ANY_OBJECT
from octavo_core.text.tokenizer import Tokenizer

_SPACE = r"/\s*/"


class ToolGrammar:
    """Each public method gives the Lark source of a reply, after any reasoning."""

    def __init__(
        self, form: ReplyFormat, tools: Mapping[str, Schema], tokenizer: Tokenizer, several: bool
    ) -> None:
        self._format = form
        self._tools = tools
        self._several = several
        self._rules = Rules(tokenizer)
        self._keyed: dict[KeyedArguments, KeyedGrammar] = {}
        # An alternative whose markers this model has no tokens for is another model's.
        self._syntaxes = [form.calls[0]] + [
            each
            for each in form.calls[1:]
            if all(tokenizer.token_id(marker) is not None for marker in MARKER.findall(each.first))
            and all(can_fill(each.first, NAME, name) for name in tools)
        ]

    def only_calls(self) -> str:
        return self._rules.source(either(self._calls(each, each.first) for each in self._syntaxes))

    def calls_or_json(self, answer: Mapping[str, Any]) -> str:
        """A call that is bare JSON becomes a branch of the answer's schema, for one lexer."""
        bare = [each.objects for each in self._syntaxes if each.objects and not each.opener]
        if bare:
            definitions: dict[str, Any] = {}
            options = [standalone(Schema(answer), definitions)]
            options += [self._as_json(each, definitions) for each in dict.fromkeys(bare)]
            answer = {"anyOf": options, "$defs": definitions}
        marked = [each for each in self._syntaxes if each.opener or not each.objects]
        calls = [self._calls(each, each.first) for each in marked]
        return self._rules.source(either([*calls, json_rule(self._rules, answer)]))

    def calls_or_text(self) -> str:
        """Free text, in which nothing that the parser would take for a call can be written."""
        rules, form = self._rules, self._format
        leads = [rules.lead(each.opener).text for each in form.calls if self._follows_text(each)]
        first_only = [self._start(each) for each in form.calls if not self._follows_text(each)]
        if form.reasoning:  # or the text would take a plain opening, and the reasoning with it
            first_only.append(f"{_SPACE} {quoted(form.reasoning.openings[0].strip())}")
        text = rules.text(leads, not_first=first_only)
        options = [f"{text}?"]
        separators = [rules.pattern(each) for each in form.separators if rules.has_token(each)]
        for syntax in self._syntaxes:
            lead = rules.lead(syntax.opener)
            if not self._follows_text(syntax):
                # Were the blanks a terminal of their own, the text would take them and go on.
                calls = self._calls(syntax, syntax.first.lstrip(), after=f"{BLANKS}?")
                options.append(calls)
            elif lead.is_token:
                before, token, after = syntax.first.partition(lead.text)
                calls = self._calls(syntax, token + after)
                options.append(f"{rules.pattern(before.lstrip(), after=f'{text}?')} {calls}")
            else:
                calls = self._calls(syntax, syntax.first)
                opened = rules.rule(f"{text}? {quoted(lead.text)}", "[lazy]")
                options.append(
                    f"{opened} {self._calls(syntax, syntax.first.partition(lead.text)[2])}"
                )
            options += [f"{text} {separator} {calls}" for separator in separators]
        return rules.source(either(options))

    def _follows_text(self, syntax: CallSyntax) -> bool:
        """An opener such as "to=", which needs a later token to be one, may be in any text."""
        rules, opener = self._rules, syntax.opener
        is_distinct = "<" in opener or rules.has_token(opener) or not rules.has_token(syntax.first)
        return bool(opener) and is_distinct

    def _start(self, syntax: CallSyntax) -> str:
        """An expression for the start of a reply that may be such a call."""
        if form := syntax.objects:
            keys = f"{form.name_key}|{form.arguments_key}|type|id|arguments|parameters"
            return rf'/\s*\[?\s*\{{\s*"({keys})"/'
        if syntax.opener:
            return f"{_SPACE} {quoted(syntax.opener.strip())}"
        fixed = [quoted(word.text) for word in words(before_holes(syntax.first))]
        after = [word.text for word in words(syntax.first.partition(NAME)[2])][:1] or ["{"]
        parts = [*fixed, either(map(quoted, self._tools)), quoted(after[0])]
        return " ".join(f"{_SPACE} {part}" for part in parts)

    def _calls(self, syntax: CallSyntax, first: Pattern, after: str = "") -> str:
        rules, more = self._rules, ""
        if self._several and syntax.next is not None:
            more = f"{self._call(syntax, syntax.next)}*"
        return rules.rule(f"{self._call(syntax, first, after)} {more} {rules.pattern(syntax.last)}")

    def _call(self, syntax: CallSyntax, head: Pattern, after: str = "") -> str:
        rules = self._rules
        options = (
            f"{rules.pattern(head, {NAME: quoted(name)}, after=after)} "
            f"{self._arguments(syntax, schema)}"
            for name, schema in self._tools.items()
        )
        return rules.rule(" | ".join(options))

    def _arguments(self, syntax: CallSyntax, schema: Schema) -> str:
        if (form := syntax.keyed) is None:
            return json_rule(self._rules, schema.node if schema.is_enforced else ANY_OBJECT)
        if form not in self._keyed:
            self._keyed[form] = KeyedGrammar(self._rules, form, f"value{len(self._keyed)}")
        return self._keyed[form].arguments(schema)

    def _as_json(self, form: JsonObjects, definitions: dict[str, Any]) -> dict[str, Any]:
        calls = [
            {
                "type": "object",
                "properties": {
                    form.name_key: {"const": name},
                    form.arguments_key: standalone(schema, definitions, f"tool{at}_")
                    if schema.is_enforced
                    else ANY_OBJECT,
                },
                "required": [form.name_key, form.arguments_key],
                "additionalProperties": False,
            }
            for at, (name, schema) in enumerate(self._tools.items())
        ]
        most = {} if self._several else {"maxItems": 1}
        listed = {"type": "array", "items": {"anyOf": calls}, "minItems": 1, **most}
        return listed if form.listed else {"anyOf": calls}
