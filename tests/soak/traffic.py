"""Mixed traffic from well and badly behaved clients, each checked against an undisturbed run."""

import asyncio
import json
import random
from collections import Counter
from contextlib import aclosing
from dataclasses import asdict, dataclass

import httpx2

from octavo import AsyncClient, Overloaded, Receipt, RequestFailed, SamplingParams, Unavailable

WORDS = ["hello", "world", "the", "thing", "é", "日本", "a", "of"]
GRAMMARS = [
    {"regex": "[a-f]{3}-[0-9]{2}"},
    {"choice": ["yes", "no", "the world"]},
    {"json_schema": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}},
]
MANNERS = {"reads": 85, "over HTTP": 5, "cancels": 6, "pauses": 2, "stops reading": 2}
KEYS = {"sk-busy": 80, "sk-steady": 18, "sk-rare": 2}  # with their parts of the traffic
KINDS = {"chat": 40, "text": 25, "long": 10, "grammar": 15, "n": 10}
PAUSE_SECONDS = 1.0
HUNG_SECONDS = 300


@dataclass(frozen=True)
class Case:
    prompt: str
    chat: bool
    params: SamplingParams
    priority: int


def make_cases(count: int, chance: random.Random, kinds: dict[str, int] = KINDS) -> list[Case]:
    def words(number: int) -> str:
        return " ".join(chance.choices(WORDS, k=number))

    documents = [words(120) for _ in range(8)]
    cases = []
    for seed in range(count):
        kind = chance.choices(list(kinds), list(kinds.values()))[0]
        options = {
            "grammar": chance.choice(GRAMMARS),
            "n": {"n": 3},
            "long n": {"n": 3},
            "text": {"stop": ["a", "hello"], "top_p": 0.9},
            "chat": {"repetition_penalty": 1.1},
        }.get(kind, {})
        prompt = (chance.choice(documents) if "long" in kind else "") + words(chance.randint(1, 8))
        params = SamplingParams(seed=seed, max_tokens=chance.choice([2, 4, 8, 24, 96]), **options)
        cases.append(Case(prompt, kind == "chat", params, chance.randint(0, 2)))
    return cases


class Traffic:
    """`outcomes` counts how each request ended. Those that begin with WRONG break a promise."""

    def __init__(
        self, grpc_address: str, http_url: str, cases: list[Case], salts: int = 50
    ) -> None:
        self.outcomes: Counter[str] = Counter()
        self.events: Counter[str] = Counter()  # by the receipts of gRPC calls
        self._salts = salts
        self._clients = {key: AsyncClient(grpc_address, api_key=key) for key in KEYS}
        self._http = httpx2.AsyncClient(base_url=http_url, timeout=None)
        self._cases = cases
        self._undisturbed: list[list[str]] = []

    async def close(self) -> None:
        for client in self._clients.values():
            await client.close()
        await self._http.aclose()

    async def learn(self) -> None:
        """Take each case's texts from a quiet fleet, one case at a time."""
        key = next(iter(KEYS))
        self._undisturbed = [await self._over_grpc(case, "reads", key, "") for case in self._cases]

    async def send(self, chance: random.Random) -> None:
        index = chance.randrange(len(self._cases))
        manner = chance.choices(list(MANNERS), list(MANNERS.values()))[0]
        key = chance.choices(list(KEYS), list(KEYS.values()))[0]
        salt = str(chance.randrange(self._salts))  # so that caches and the registry turn over
        try:
            async with asyncio.timeout(HUNG_SECONDS):
                if manner == "over HTTP":
                    texts = await self._over_http(self._cases[index], key, salt)
                else:
                    texts = await self._over_grpc(self._cases[index], manner, key, salt)
        except (Overloaded, Unavailable) as error:
            outcome = type(error).__name__
        except RequestFailed as error:
            outcome = "three crashes" if "replicas were lost" in str(error) else f"WRONG: {error}"
        except Exception as error:
            outcome = f"WRONG: {error!r}"
        else:
            pairs = list(zip(self._undisturbed[index], texts, strict=True))
            if manner in ("cancels", "stops reading"):
                outcome, same = "left", all(whole.startswith(text) for whole, text in pairs)
            else:
                outcome, same = "whole", all(whole == text for whole, text in pairs)
            outcome = outcome if same else f"WRONG: the text of case {index}"
        self.outcomes[outcome] += 1

    async def _over_grpc(self, case: Case, manner: str, key: str, salt: str) -> list[str]:
        options = {"priority": case.priority, "cache_salt": salt}
        if case.chat:
            stream = self._clients[key].chat_stream(_messages(case), case.params, **options)
        else:
            stream = self._clients[key].generate_stream(case.prompt, case.params, **options)
        choices = _Choices(case)
        async with aclosing(stream):
            async for delta in stream:
                choices.add(delta.index, delta.text, delta.finish_reason)
                if delta.receipt:
                    self._count(delta.receipt)
                if manner in ("pauses", "stops reading"):
                    await asyncio.sleep(PAUSE_SECONDS)
                if manner in ("cancels", "stops reading"):
                    return choices.texts
                manner = "reads"
        return choices.whole()

    def _count(self, receipt: Receipt) -> None:
        self.events.update(migrations=receipt.migrations, preemptions=receipt.preemptions)
        self.events["restores"] += bool(receipt.restored_tokens)
        if receipt.transferred_tokens:
            self.events["pulls"] += receipt.route_reason == "pull"
            self.events["moves with KV"] += bool(receipt.migrations)

    async def _over_http(self, case: Case, key: str, salt: str) -> list[str]:
        body = {name: value for name, value in asdict(case.params).items() if value is not None}
        for grammar, field in (("regex", "regex"), ("choice", "choice"), ("json_schema", "json")):
            if grammar in body:
                body["structured_outputs"] = {field: body.pop(grammar)}
        body |= {"messages": _messages(case)} if case.chat else {"prompt": case.prompt}
        body |= {"stream": True, "priority": case.priority, "cache_salt": salt}
        path, choices = "/v1/chat/completions" if case.chat else "/v1/completions", _Choices(case)
        async with self._http.stream("POST", path, json=body, headers={"x-api-key": key}) as reply:
            if reply.status_code != 200:
                _raise(json.loads(await reply.aread())["error"])
            async for line in reply.aiter_lines():
                event = json.loads(line[6:]) if line.startswith("data: {") else {}
                if error := event.get("error"):
                    _raise(error)
                for choice in event.get("choices", ()):
                    text = choice["delta"].get("content") if case.chat else choice["text"]
                    choices.add(choice["index"], text or "", choice["finish_reason"])
        return choices.whole()


class _Choices:
    """Holds a stream to ending each choice exactly once."""

    def __init__(self, case: Case) -> None:
        self.texts = [""] * (case.params.n or 1)
        self._open = set(range(len(self.texts)))

    def add(self, index: int, text: str, finish_reason: str | None) -> None:
        if index not in self._open:
            raise AssertionError("a message came after its choice had ended")
        self.texts[index] += text
        if finish_reason:
            self._open.remove(index)

    def whole(self) -> list[str]:
        if self._open:
            raise AssertionError("the stream closed before every choice had ended")
        return self.texts


def _messages(case: Case) -> list[dict[str, str]]:
    return [{"role": "user", "content": case.prompt}]


def _raise(error: dict[str, str]) -> None:
    kinds = {"overloaded": Overloaded, "unavailable": Unavailable}
    raise kinds.get(error["code"], RequestFailed)(error["message"])
