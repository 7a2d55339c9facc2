"""The official SDK, and what its own stream accumulator makes of a streamed reply."""

import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.support.services import PATIENCE, wait_for

WEATHER_TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Oslo", "Lima"]}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}
CLOCK_TOOL = {"type": "function", "function": {"name": "clock", "description": "The time."}}


def sdk(service, api_key="none"):
    return openai.OpenAI(
        base_url=f"{service.http_url}/v1", api_key=api_key, max_retries=0, timeout=PATIENCE
    )


def wait_for_models(client, count):
    wait_for(lambda: len(client.models.list().data) == count, f"{count} models")


def user(text):
    return [{"role": "user", "content": text}]


def chat_both_ways(client, **request):
    """The unstreamed reply, once the streamed one has been found equal to it."""
    unstreamed = client.chat.completions.create(**request)
    state = ChatCompletionStreamState()
    options = {"stream": True, "stream_options": {"include_usage": True}}
    for chunk in client.chat.completions.create(**request, **options):
        state.handle_chunk(chunk)
    streamed = state.current_completion_snapshot
    by_index = sorted(streamed.choices, key=lambda choice: choice.index)
    assert [_chat_view(each) for each in by_index] == [
        _chat_view(each) for each in unstreamed.choices
    ]
    assert _counts(streamed.usage) == _counts(unstreamed.usage)
    return unstreamed


def _chat_view(choice):
    message = choice.message
    return (
        (choice.index, choice.finish_reason, message.role, message.content),
        getattr(message, "reasoning", None),
        [(call.function.name, call.function.arguments) for call in message.tool_calls or ()],
        choice.logprobs and [(each.token, each.bytes) for each in choice.logprobs.content],
    )


def complete_both_ways(client, **request):
    unstreamed = client.completions.create(**request)
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.completions.create(**request, **options)
    for choice in unstreamed.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        reasons = [part.finish_reason for part in parts]
        assert reasons == [None] * (len(parts) - 1) + [choice.finish_reason]
        for column in ("tokens", "text_offset") if choice.logprobs else ():
            joined = [item for part in parts for item in getattr(part.logprobs, column)]
            assert joined == getattr(choice.logprobs, column)
    assert last.choices == []
    assert _counts(last.usage) == _counts(unstreamed.usage)
    return unstreamed


def _counts(usage):
    return usage.prompt_tokens, usage.completion_tokens, usage.total_tokens
