"""What the tests of the several HTTP APIs share."""

import json

KEY = "a-key"
CONTEXT = 1024
FAILING_TOKEN = 40_000

CITY = '{"city": "Tromsø 😀"}'
WEATHER_CALL = f'<tool_call>\n{{"name": "weather", "arguments": {CITY}}}\n</tool_call>'
CLOCK_CALL = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
# As the "qwen" family writes reasoning, text and two calls.
FULL_REPLY = f"<think>\nHm \u2028 é.\n</think>\n\nOn it.\n{WEATHER_CALL}\n{CLOCK_CALL}"


def named_events(response):
    """The data of a stream in which each event's name is its `type`."""
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    events = []
    for event in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = event.splitlines()
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def ignored_fields(response):
    assert response.is_success, response.text
    listed = response.headers.get("x-octavo-ignored-fields")
    return listed.split(", ") if listed else []
