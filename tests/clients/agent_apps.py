"""Applications of today's agent clients. Each chats, streams, and makes a tool round trip.

One runs in the clients' environment, and prints what it saw as JSON. With `guided`, which a model
of 135M parameters needs, replies are greedy and short, and the first turn must call the tool.
Without it the client is given nothing but the server's address and the model's name.
"""

import asyncio
import json
import os
import sys
from functools import partial
from types import SimpleNamespace
from typing import Literal

APP, TASK = sys.argv[1], SimpleNamespace(**json.loads(sys.argv[2]))
BASE_URL = f"{TASK.url}/v1"
ABOUT = "The weather in a city."
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
cities = []


def weather(city: Literal["Oslo", "Lima"]) -> str:
    """The weather in a city."""
    cities.append(city)
    return TASK.result


def guided(**settings):
    return settings if TASK.guided else {}


def user(content):
    return [{"role": "user", "content": content}]


def openai_responses():
    import openai

    client = openai.OpenAI(_strict_response_validation=True)
    common = {"model": TASK.model, **guided(temperature=0, max_output_tokens=60)}
    reply = client.responses.create(input=TASK.question, **common).output_text
    with client.responses.stream(input=TASK.question, **common) as stream:
        pieces = [event.delta for event in stream if event.type == "response.output_text.delta"]

    function = {"name": "weather", "description": ABOUT, "parameters": PARAMETERS, "strict": True}
    ask = partial(client.responses.create, tools=[{"type": "function", **function}], **common)
    history = user(TASK.errand)
    history += ask(
        input=history, **guided(tool_choice={"type": "function", "name": "weather"})
    ).output
    call = history[-1]
    result = weather(**json.loads(call.arguments))
    history.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    return reply, pieces, ask(input=history, **guided(tool_choice="none")).output_text


def anthropic_messages():
    import anthropic

    def text_of(message):
        return "".join(block.text for block in message.content if block.type == "text")

    def blocks_of(message):
        return [
            b.model_dump(include={"type", "text", "thinking", "name", "input"})
            for b in message.content
        ]

    client = anthropic.Anthropic(_strict_response_validation=True)
    common = {"model": TASK.model, "max_tokens": 100, **guided(extra_body={"temperature": 0})}
    first = client.messages.create(messages=user(TASK.question), **common)
    counted = client.messages.count_tokens(messages=user(TASK.question), model=TASK.model)
    assert counted.input_tokens == first.usage.input_tokens + first.usage.cache_read_input_tokens
    with client.messages.stream(messages=user(TASK.question), **common) as stream:
        pieces = list(stream.text_stream)

    history = user(TASK.errand)
    common["tools"] = [{"name": "weather", "description": ABOUT, "input_schema": PARAMETERS}]
    calling = {
        "messages": history,
        **common,
        **guided(tool_choice={"type": "tool", "name": "weather"}),
    }
    with client.messages.stream(**calling) as stream:
        request = stream.get_final_message()
    assert request.stop_reason == "tool_use"
    assert blocks_of(request) == blocks_of(client.messages.create(**calling))
    call = request.content[-1]
    result = {"type": "tool_result", "tool_use_id": call.id, "content": weather(**call.input)}
    history += [{"role": "assistant", "content": request.content}, *user([result])]
    last = client.messages.create(
        messages=history, **common, **guided(tool_choice={"type": "none"})
    )
    return text_of(first), pieces, text_of(last)


async def agents_sdk():
    from agents import Agent, ModelSettings, Runner, function_tool

    def agent(tools, **more):
        settings = ModelSettings(temperature=0, max_tokens=60, **more)
        return Agent("helper", model=TASK.model, tools=tools, **guided(model_settings=settings))

    reply = (await Runner.run(agent([]), TASK.question)).final_output
    pieces = [
        event.data.delta
        async for event in Runner.run_streamed(agent([]), TASK.question).stream_events()
        if event.type == "raw_response_event" and event.data.type == "response.output_text.delta"
    ]
    errand = Runner.run_streamed(
        agent([function_tool(weather)], tool_choice="weather"), TASK.errand
    )
    async for _ in errand.stream_events():
        pass
    return reply, pieces, errand.final_output


async def pydantic_ai(provider):
    from pydantic_ai import Agent

    def settings(context):
        choice = ["weather"] if context.run_step == 1 else "none"
        return {"tool_choice": choice, "parallel_tool_calls": False}

    # It sends no temperature to a model of Anthropic's that it does not know. This is greedy too.
    common = guided(model_settings={"extra_body": {"min_p": 1}, "max_tokens": 60})
    agent = Agent(f"{provider}:{TASK.model}", **common)
    reply = (await agent.run(TASK.question)).output
    async with agent.run_stream(TASK.question) as stream:
        pieces = [piece async for piece in stream.stream_text(delta=True, debounce_by=None)]
    agent.tool_plain(weather)
    return reply, pieces, (await agent.run(TASK.errand, **guided(model_settings=settings))).output


async def dspy_lm():
    import dspy
    from dspy.lm15 import Config, FunctionTool, Message, Request, ToolChoice

    class Ask(dspy.Module):
        def forward(self, question):
            [output] = lm(question, cache=False)
            return dspy.Prediction(text=output if isinstance(output, str) else output["text"])

    def ask(messages, choice):
        config = Config(temperature=0, max_tokens=60, tool_choice=choice)
        tools = (FunctionTool(name="weather", description=ABOUT, parameters=PARAMETERS),)
        return lm(Request(model=lm.model, messages=messages, tools=tools, **guided(config=config)))

    lm = dspy.LM(f"openai/{TASK.model}", api_base=BASE_URL, **guided(temperature=0, max_tokens=60))
    dspy.configure(lm=lm)
    reply = Ask()(TASK.question).text
    *chunks, _prediction = [each async for each in dspy.streamify(Ask())(TASK.question)]
    pieces = [chunk.choices[0].delta.content for chunk in chunks if chunk.choices]

    question = Message.user(TASK.errand)
    request = ask((question,), ToolChoice(mode="required", parallel=False))
    [call] = request.tool_calls
    result = Message.tool(call.id, weather(**call.input))
    return reply, pieces, ask((question, request.message, result), ToolChoice(mode="none")).text


def litellm_completion(provider):
    import litellm

    ask = partial(
        litellm.completion,
        model=f"{provider}/{TASK.model}",
        api_base=TASK.url if provider == "anthropic" else BASE_URL,
        **guided(temperature=0, max_tokens=60),
    )
    reply = ask(messages=user(TASK.question)).choices[0].message.content
    chunks = ask(messages=user(TASK.question), stream=True)
    pieces = [chunk.choices[0].delta.content for chunk in chunks]

    function = {"name": "weather", "description": ABOUT, "parameters": PARAMETERS}
    ask = partial(ask, tools=[{"type": "function", "function": function}])
    history = user(TASK.errand)
    named = {"type": "function", "function": {"name": "weather"}}
    request = ask(messages=history, **guided(tool_choice=named)).choices[-1].message
    [call] = request.tool_calls
    result = weather(**json.loads(call.function.arguments))
    history += [request, {"role": "tool", "tool_call_id": call.id, "content": result}]
    return (
        reply,
        pieces,
        ask(messages=history, **guided(tool_choice="none")).choices[0].message.content,
    )


def stay_on_loopback(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
        print(f"The client looked for {arguments[0]}.", file=sys.stderr, flush=True)
        os._exit(1)  # a client would swallow an exception


APPS = {
    "openai": openai_responses,
    "anthropic": anthropic_messages,
    "agents": agents_sdk,
    "pydantic-ai": partial(pydantic_ai, "openai"),
    "pydantic-ai-anthropic": partial(pydantic_ai, "anthropic"),
    "dspy": dspy_lm,
    "litellm": partial(litellm_completion, "openai"),
    "litellm-responses": partial(litellm_completion, "openai/responses"),
    "litellm-anthropic": partial(litellm_completion, "anthropic"),
}

if __name__ == "__main__":
    sys.addaudithook(stay_on_loopback)
    os.environ |= {"OPENAI_BASE_URL": BASE_URL, "ANTHROPIC_BASE_URL": TASK.url}
    seen = APPS[APP]()
    reply, pieces, answer = asyncio.run(seen) if asyncio.iscoroutine(seen) else seen
    pieces = list(filter(None, pieces))
    print(json.dumps({"reply": reply, "pieces": pieces, "cities": cities, "answer": answer}))
