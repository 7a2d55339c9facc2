"""A `Chat` to and from its message in the public protocol."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from octavo_core.api import checks, limits
from octavo_core.api.call import Chat, NamedTool, ToolChoice, tool_choice_of
from octavo_core.chat.messages import Message, Part, TextPart
from octavo_core.chat.validation import validate_chat
from octavo_core.errors import InvalidRequest
from octavo_core.frontend.image_sources import ImageSource, image_sources
from octavo_core.pb import inference_pb2 as pb


def decode_chat(chat: pb.Chat) -> Chat:
    messages = checks.sequence("messages", chat.messages, limits.MAX_MESSAGES)
    if sum(len(message.tool_calls) for message in messages) > limits.MAX_MESSAGES:
        raise InvalidRequest("messages", f"hold more than {limits.MAX_MESSAGES} tool calls")
    if sum(len(message.parts) for message in messages) > limits.MAX_JSON_VALUES:
        raise InvalidRequest("messages", f"hold more than {limits.MAX_JSON_VALUES} parts")
    variables = checks.text("template_kwargs", chat.template_kwargs, limits.MAX_PROMPT_CHARS)
    tools = _decode_objects("tools", chat.tools, limits.MAX_TOOLS)
    return Chat(
        messages=[_decode_message(f"messages[{i}]", each) for i, each in enumerate(messages)],
        tools=tools,
        template_kwargs=checks.parse_json("template_kwargs", variables or "{}"),
        add_generation_prompt=_true_unless_set(chat, "add_generation_prompt"),
        continue_final_message=chat.continue_final_message,
        tool_choice=_decode_tool_choice(chat, tools),
        parallel_tool_calls=_true_unless_set(chat, "parallel_tool_calls"),
        documents=_decode_objects("documents", chat.documents, limits.MAX_MESSAGES),
        reasoning_effort=chat.reasoning_effort or None,
    )


def _true_unless_set(chat: Any, name: str) -> bool:
    return bool(getattr(chat, name) or not chat.HasField(name))


def _decode_tool_choice(chat: pb.Chat, tools: Sequence[object]) -> ToolChoice:
    if chat.HasField("tool_name"):
        return NamedTool(chat.tool_name)
    if chat.tool_choice not in ("", "auto", "required", "none"):
        reason = 'must be "auto", "required" or "none"; to name a tool, set tool_name'
        raise InvalidRequest("tool_choice", reason)
    return tool_choice_of(chat.tool_choice or None, tools)


def _decode_objects(field: str, given: Sequence[str], most: int) -> list[dict[str, Any]]:
    sources = checks.sequence(field, given, most)
    checks.text(field, "".join(sources), limits.MAX_PROMPT_CHARS)
    objects = [checks.parse_json(f"{field}[{i}]", source) for i, source in enumerate(sources)]
    for i, each in enumerate(objects):
        if not isinstance(each, dict):
            raise checks.wrong_type(f"{field}[{i}]", "an object", each)
    return objects


def _decode_message(name: str, message: pb.Message) -> dict[str, Any]:
    decoded = {field.name: value for field, value in message.ListFields()}
    if parts := decoded.pop("parts", None):
        if "content" in decoded:
            raise InvalidRequest(f"{name}.parts", "cannot be combined with content")
        decoded["content"] = [_decode_part(f"{name}.parts[{i}]", p) for i, p in enumerate(parts)]
    decoded["tool_calls"] = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }
        for call in message.tool_calls
    ]
    return decoded


def _decode_part(name: str, part: pb.ContentPart) -> dict[str, Any]:
    if (kind := part.WhichOneof("kind")) is None:
        raise InvalidRequest(name, "must hold text, image or image_url")
    return {"type": kind, kind: getattr(part, kind)}


def encode_chat(chat: Chat) -> pb.Chat:
    conversation, choice = validate_chat(chat), chat.tool_choice
    copier = checks.JsonCopier(limits.MAX_PROMPT_CHARS)
    variables, images = conversation.template_kwargs, iter(image_sources(chat, None))
    return pb.Chat(
        messages=[_encode_message(message, images) for message in conversation.messages],
        # As the caller wrote them: what a template is given has lost `strict`.
        tools=[json.dumps(copier.copy("tools", tool)) for tool in chat.tools],
        template_kwargs=json.dumps(variables) if variables else "",
        add_generation_prompt=conversation.add_generation_prompt,
        continue_final_message=conversation.continue_final_message,
        tool_choice=choice if isinstance(choice, str) else None,
        tool_name=choice.name if isinstance(choice, NamedTool) else None,
        parallel_tool_calls=checks.boolean("parallel_tool_calls", chat.parallel_tool_calls),
        documents=map(json.dumps, conversation.documents),
        reasoning_effort=conversation.reasoning_effort,
    )


def _encode_message(message: Message, images: Iterator[ImageSource]) -> pb.Message:
    if message.extra:
        known = ", ".join(pb.Message.DESCRIPTOR.fields_by_name)
        raise InvalidRequest("messages", f"over gRPC a message may hold only {known}")
    return pb.Message(
        role=message.role,
        content="" if message.images else message.text,
        parts=[_encode_part(part, images) for part in message.parts] if message.images else (),
        name=message.name,
        tool_calls=[
            pb.ToolCall(id=call.id, name=call.name, arguments=json.dumps(call.arguments))
            for call in message.tool_calls
        ],
        tool_call_id=message.tool_call_id,
        reasoning_content=message.reasoning,
    )


def _encode_part(part: Part, images: Iterator[ImageSource]) -> pb.ContentPart:
    if isinstance(part, TextPart):
        return pb.ContentPart(text=part.text)
    image = next(images)
    return pb.ContentPart(image_url=image.url) if image.url else pb.ContentPart(image=image.data)
