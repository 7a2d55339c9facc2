"""From a `Conversation` to a prompt of which the template has dropped nothing.

The conversation is given in the template's dialect, and the prompt is checked. Probes cannot
foresee every conversation, so one that still loses something is rewritten further, or refused.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from octavo_core.chat.coverage import Kind, is_evident, trace
from octavo_core.chat.dialect import Dialect
from octavo_core.chat.image_order import MisplacedImage, image_order, misplaced
from octavo_core.chat.messages import Conversation, ImagePart
from octavo_core.chat.reasoning_effort import effort_variables
from octavo_core.chat.rewrites import CallWriter
from octavo_core.chat.template_probe import shows_images, traits_of, with_whole_schemas
from octavo_core.errors import InvalidRequest
from octavo_core.text.control_tokens import ControlTokens
from octavo_core.text.placeholders import Placeholders
from octavo_core.text.template import ChatTemplate

_AS_TEXT = ("calls_as_text", "results_as_user")
# The switches of `Dialect` to try for each kind of loss, the mildest first.
_REMEDIES: dict[Kind | None, tuple[str, ...]] = {
    "system": ("usual_roles", "join_parts", "one_system_message", "system_as_user"),
    "text": ("usual_roles", "join_parts", "alternate", *_AS_TEXT),
    "text beside calls": ("usual_roles", "join_parts", "text_apart_from_calls", *_AS_TEXT),
    "call": ("usual_roles", "object_arguments", "one_call_a_turn", *_AS_TEXT),
    "result": ("usual_roles", "join_parts", "one_call_a_turn", *_AS_TEXT),
    "tool": ("complete_tools", "alternate", "describe_tools"),
    "document": (),
    "image": ("usual_roles", "join_parts", "result_images_as_user", "system_as_user", *_AS_TEXT),
    None: (  # the template raised an error, which could be about anything
        *("usual_roles", "join_parts", "one_system_message", "alternate", "system_as_user"),
        *("complete_tools", "object_arguments", "short_ids", "text_apart_from_calls"),
        *("result_images_as_user", *_AS_TEXT, "describe_tools"),
    ),
}


class Rendered(NamedTuple):
    prompt: str  # with any marks of `ControlTokens`
    ignored_fields: tuple[str, ...] = ()
    images: Sequence[ImagePart] = ()  # one for each placeholder in it


class _Failure(NamedTuple):
    error: InvalidRequest
    kind: Kind | None


def render(
    conversation: Conversation,
    template: ChatTemplate,
    write_calls: CallWriter,
    control_tokens: ControlTokens | None = None,
    placeholders: Placeholders | None = None,
) -> Rendered:
    """Raises `InvalidRequest`, naming what cannot be shown. Images need `placeholders`."""
    if placeholders:
        template = template.for_images
        if not shows_images(template, placeholders.text):
            raise misplaced(conversation.images[0])
    if control_tokens:
        conversation = control_tokens.mark(conversation)
    if conversation.tools:
        conversation = replace(conversation, tools=with_whole_schemas(template, conversation.tools))
    ignored: tuple[str, ...] = ()
    if (effort := conversation.reasoning_effort) is not None:
        variables = effort_variables(template, bool(conversation.tools), effort)
        ignored = () if variables else ("reasoning_effort",)
        variables = {**variables, **conversation.template_kwargs}
        conversation = replace(conversation, template_kwargs=variables)
    renderer = _Renderer(conversation, template, write_calls, control_tokens, placeholders)
    return renderer.whole_prompt()._replace(ignored_fields=ignored)


class _Renderer:
    def __init__(
        self,
        conversation: Conversation,
        template: ChatTemplate,
        write_calls: CallWriter,
        control_tokens: ControlTokens | None,
        placeholders: Placeholders | None,
    ) -> None:
        self._conversation = conversation
        self._template = template
        self._write_calls = write_calls
        self._control_tokens = control_tokens
        self._placeholders = placeholders
        self._traits = traits_of(template, bool(conversation.tools))

    def whole_prompt(self) -> Rendered:
        switches: list[str] = []
        outcome, error = self._attempt(switches), None
        while isinstance(outcome, _Failure):
            if outcome.kind or error is None:  # a template's later errors may be a remedy's doing
                error = outcome.error
            if (remedy := self._next_remedy(switches, _REMEDIES[outcome.kind])) is None:
                raise error
            switches.append(remedy)
            outcome = self._attempt(switches)
        for switch in switches[:-1]:  # some were tried in vain
            fewer = [each for each in switches if each != switch]
            if isinstance(rendered := self._attempt(fewer), Rendered):
                switches, outcome = fewer, rendered
        return outcome

    def _next_remedy(self, switches: list[str], remedies: Iterable[str]) -> str | None:
        _, so_far = self._adapted(switches)
        return next((r for r in remedies if self._adapted([*switches, r])[1] != so_far), None)

    def _adapted(self, switches: list[str]) -> tuple[Dialect, Conversation]:
        changes: dict[str, Any] = dict.fromkeys(switches, True)
        dialect = replace(self._traits.dialect, **changes) if changes else self._traits.dialect
        return dialect, dialect.adapt(self._conversation, self._write_calls)

    def _attempt(self, switches: list[str]) -> Rendered | _Failure:
        dialect, adapted = self._adapted(switches)

        def run(conversation: Conversation) -> str:
            text = self._template.render(dialect.to_chat(conversation))
            return self._control_tokens.unescape(text) if self._control_tokens else text

        try:
            prompt, placeholders = run(adapted), self._placeholders
            is_whole = is_evident(adapted, prompt, self._traits.boilerplate)
            if is_whole or not (lost := trace(adapted, run).lost):
                images = image_order(adapted, prompt, placeholders, run) if placeholders else ()
                return Rendered(prompt, images=images)
        except MisplacedImage as error:
            return _Failure(error, "image")
        except InvalidRequest as error:
            return _Failure(error, None)
        reason = "this model's chat template would leave it out of the prompt (--chat-template)"
        return _Failure(InvalidRequest(lost[0].field, reason), lost[0].kind)
