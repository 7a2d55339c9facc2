"""The form in which a conversation is given to a template, so that all of it is shown."""

from dataclasses import dataclass, replace
from typing import Any

from octavo_core.api.call import Chat
from octavo_core.chat import rewrites
from octavo_core.chat.messages import Conversation, FunctionCall, Message, Part, TextPart
from octavo_core.chat.rewrites import CallWriter, Messages
from octavo_core.chat.validation import REASONING_KEYS


@dataclass(frozen=True, slots=True, kw_only=True)
class Dialect:
    """The defaults give a template what transformers would. `rewrites` explains most switches."""

    # The messages.
    developer_as_system: bool = False
    usual_roles: bool = False
    join_parts: bool = False
    one_system_message: bool = False
    system_as_user: bool = False
    alternate: bool = False
    # The tools.
    complete_tools: bool = False
    describe_tools: bool = False
    # Earlier calls and their results.
    short_ids: bool = False
    named_ids: bool = False
    object_arguments: bool = False
    text_arguments: bool = False
    one_call_a_turn: bool = False
    text_apart_from_calls: bool = False
    calls_as_text: bool = False
    result_role: str = "tool"
    result_images_as_user: bool = False
    results_as_user: bool = False
    # The template's variables.
    roles_with_parts: frozenset[str] = frozenset()  # their content is a list, not a string
    always_reasoning: bool = False  # an assistant's turn has the key even if it is empty
    always_tools: bool = False  # `tools` is a list even if it is empty

    def adapt(self, conversation: Conversation, write_calls: CallWriter) -> Conversation:
        messages, tools = self._adapt_roles(conversation.messages), conversation.tools
        if self.complete_tools and not self.describe_tools:
            tools = tuple(map(rewrites.complete_tool, tools))
        if self.describe_tools and tools:
            messages, tools = rewrites.describe_tools(messages, tools, write_calls), ()
        if self.calls_as_text:
            messages = list(rewrites.calls_as_text(messages, write_calls))
        if self.results_as_user:
            messages = rewrites.results_as_user(messages)
        elif self.result_images_as_user:
            messages = list(rewrites.result_images_as_user(messages))
        if self.alternate:
            messages = rewrites.alternate(messages)
        return replace(conversation, messages=tuple(self._adapt_calls(messages)), tools=tools)

    def to_chat(self, conversation: Conversation) -> Chat:
        """An adapted conversation as the plain values that a template reads."""
        variables = dict(conversation.template_kwargs)
        if conversation.documents:
            variables.setdefault("documents", list(conversation.documents))
        if self.always_tools and not conversation.tools:
            variables["tools"] = []
        messages = conversation.messages
        return Chat(
            list(map(self._turn, rewrites.named_ids(messages) if self.named_ids else messages)),
            [tool.definition for tool in conversation.tools],
            variables,
            conversation.add_generation_prompt,
            conversation.continue_final_message,
        )

    def _adapt_roles(self, messages: Messages) -> Messages:
        if self.developer_as_system:
            messages = rewrites.rename_role(messages, "developer", "system")
        if self.usual_roles:
            messages = rewrites.usual_roles(messages)
        if self.join_parts:
            messages = rewrites.join_parts(messages)
        if self.system_as_user:
            return rewrites.system_as_user(messages)
        return rewrites.one_system_message(messages) if self.one_system_message else messages

    def _adapt_calls(self, messages: Messages) -> Messages:
        if not any(each.tool_calls or each.role == "tool" for each in messages):
            return messages
        if self.text_apart_from_calls:
            messages = list(rewrites.text_apart_from_calls(messages, self.alternate))
        if self.one_call_a_turn:
            messages = list(rewrites.one_call_a_turn(messages))
        if self.short_ids:
            messages = rewrites.short_ids(messages)
        if self.object_arguments:
            messages = rewrites.map_calls(messages, rewrites.as_object)
        if self.text_arguments:
            messages = rewrites.map_calls(messages, rewrites.as_json_text)
        if self.result_role != "tool":
            messages = rewrites.rename_role(messages, "tool", self.result_role)
        return messages

    def _turn(self, message: Message) -> dict[str, Any]:
        turn: dict[str, Any] = {"role": message.role, "content": message.text}
        if message.role in self.roles_with_parts or message.images:
            turn["content"] = list(map(_part, message.parts))
        if message.name:
            turn["name"] = message.name
        if message.tool_calls:
            turn["tool_calls"] = list(map(_call, message.tool_calls))
        if message.tool_call_id is not None:
            turn["tool_call_id"] = message.tool_call_id
        if message.reasoning or (self.always_reasoning and message.role == "assistant"):
            turn |= dict.fromkeys(REASONING_KEYS, message.reasoning)
        turn.update(message.extra)
        return turn


def _part(part: Part) -> dict[str, str]:
    return {"type": "text", "text": part.text} if isinstance(part, TextPart) else {"type": "image"}


def _call(call: FunctionCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments, **call.function_extra}
    return {"id": call.id, "type": "function", "function": function, **call.extra}
