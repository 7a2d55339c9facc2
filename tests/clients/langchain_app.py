"""A LangChain application. It runs in the clients' environment and prints what it saw as JSON."""

import json
import sys
from typing import Literal

from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, ConfigDict


class Capital(BaseModel):
    """The capital that was asked for."""

    model_config = ConfigDict(extra="forbid")
    city: Literal["Paris", "Lima", "Oslo"]


class WeatherQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")
    city: Literal["Oslo", "Lima"]


@tool(args_schema=WeatherQuery)
def weather(city: str) -> str:
    """The weather in a city."""
    return f"It is 17 degrees in {city}."


def structured_output(chat):
    question = "What is the capital of France? Answer in JSON."
    seen = {
        method: chat.with_structured_output(Capital, method=method, strict=True)
        .invoke(question)
        .city
        for method in ("json_schema", "function_calling")
    }
    seen["json_mode"] = chat.with_structured_output(method="json_mode").invoke(question)
    return seen


def tool_round_trip(chat):
    question = HumanMessage("How warm is it in Oslo?")
    calling = chat.bind_tools([weather], tool_choice="any", parallel_tool_calls=False, strict=True)
    request = calling.invoke([question])
    first, *rest = calling.stream([question])
    result = weather.invoke(request.tool_calls[0])
    answer = chat.bind_tools([weather], tool_choice="none").invoke([question, request, result])
    return {
        "calls": [(call["name"], call["args"]) for call in request.tool_calls],
        "streamed_calls": [(call["name"], call["args"]) for call in sum(rest, first).tool_calls],
        "answer": answer.content,
    }


def overflows(chat):
    try:
        chat.invoke("word " * 20_000)
    except ContextOverflowError:
        return True
    return False


if __name__ == "__main__":
    url, model = sys.argv[1:]
    chat = ChatOpenAI(base_url=url, model=model, temperature=0, max_tokens=100, max_retries=0)
    print(
        json.dumps(structured_output(chat) | tool_round_trip(chat) | {"overflow": overflows(chat)})
    )
