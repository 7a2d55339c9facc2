"""Mixed traffic from well and badly behaved clients, each checked against an undisturbed run."""

import asyncio
import random
from collections import Counter, defaultdict
from dataclasses import dataclass

import httpx2

from octavo_core.errors import ModelNotFound, Overloaded, RateLimited, RequestFailed, Unavailable
from tests.soak.apis import GRPC, Call, Clients, apis_for, count_receipt
from tests.soak.cases import Case

MANNERS = {"reads": 82, "over HTTP": 8, "cancels": 6, "pauses": 2, "stops reading": 2}
ADMIN, LIMITED, FLOODING = "sk-busy", "sk-limited", "sk-flooding"
KEYS = {ADMIN: 79, "sk-steady": 18, "sk-rare": 2, LIMITED: 1, FLOODING: 0}  # with their parts
CHANGING = "changing"  # an adapter that is loaded, replaced and unloaded all the while
HUNG_SECONDS = 300
BACK_OFF_SECONDS = 0.25


@dataclass
class Router:
    clients: Clients
    part: int  # of the traffic, while it is up
    is_up: bool = True
    stops: int = 0


class Traffic:
    """`outcomes` counts how each request ended.

    Those that begin with WRONG break a promise. Those that begin with "refused" were meant to be.
    """

    def __init__(self, routers: list[Router], cases: list[Case], salts: int) -> None:
        self.outcomes: Counter[str] = Counter()
        self.events: Counter[str] = Counter()  # whole replies by their sort, and their receipts
        self.routers, self.cases = routers, cases
        self._salts = salts  # so that caches and the registry turn over
        self._undisturbed: dict[tuple[int, str], list[dict[str, str]]] = defaultdict(list)

    async def close(self) -> None:
        for router in self.routers:
            await router.clients.close()

    async def learn(self, changing: bool = False) -> None:
        """Take the replies from a quiet fleet, one case at a time.

        Those of the adapter `CHANGING` are taken apart, once for each of its versions.
        """
        for index, case in enumerate(self.cases):
            apis = {_reference(case, api) for api in apis_for(case)}
            for api in sorted(apis) if (case.model == CHANGING) == changing else ():
                await self.routers[0].clients.send(call := Call(case, ADMIN, ""), api)
                self._undisturbed[index, api].append(call.got)

    async def send(self, chance: random.Random, key: str = "") -> None:
        case = self.cases[index := chance.randrange(len(self.cases))]
        manner, key = _draw(MANNERS, chance), key or _draw(KEYS, chance)
        api = chance.choice(apis_for(case)[1:]) if manner == "over HTTP" else GRPC
        call = Call(case, key, str(chance.randrange(self._salts)), manner)
        [router] = chance.choices(self.routers, [each.part * each.is_up for each in self.routers])
        stops = router.stops
        try:
            async with asyncio.timeout(HUNG_SECONDS):
                await router.clients.send(call, api)
            outcome = "left" if call.leaves else "whole"
        except Exception as error:
            outcome = _judge(error, call, lost_router=router.stops != stops)
        wholes = self._undisturbed[index, _reference(case, api)]
        if not any(_agrees(call.got, whole, outcome == "whole") for whole in wholes):
            outcome = f"WRONG: the reply to case {index} ({case.kind}, {case.model}) over {api}"
            print(f"{outcome}\n{dict(call.got)}\n{[*map(dict, wholes)]}\n{call.receipts}")
        self._count(outcome, call, api)
        if outcome in ("Overloaded", "Unavailable"):
            await asyncio.sleep(BACK_OFF_SECONDS)

    def _count(self, outcome: str, call: Call, api: str) -> None:
        if "WRONG" in outcome and not self.outcomes[outcome]:
            print(outcome, flush=True)
        self.outcomes[outcome] += 1
        for receipt in call.receipts:
            count_receipt(receipt, self.events)
        if outcome == "whole":
            sorts = f"of kind {call.case.kind}", f"from {call.case.model}", f"over {api}"
            self.events.update(f"replies {each}" for each in sorts)
            self.events["tool calls"] += "calls 0" in call.got

    def shown(self) -> dict[str, int]:
        sorts = {f"of kind {case.kind}" for case in self.cases}
        sorts |= {f"from {case.model}" for case in self.cases}
        sorts |= {f"over {api}" for case in self.cases for api in apis_for(case)}
        return {f"replies {each}": self.events[f"replies {each}"] for each in sorted(sorts)}


def _draw(parts: dict[str, int], chance: random.Random) -> str:
    return chance.choices(list(parts), list(parts.values()))[0]


def _reference(case: Case, api: str) -> str:
    """The API whose undisturbed reply it must equal. Each writes calls and numbers its own way."""
    return api if case.kind in ("tool", "logprobs", "embed", "rerank") else GRPC


def _agrees(got: dict[str, str], whole: dict[str, str], has_ended: bool) -> bool:
    if has_ended:
        return got == whole
    return all(whole.get(name, "").startswith(text) for name, text in got.items())


def _judge(error: Exception, call: Call, lost_router: bool) -> str:
    if lost_router and isinstance(error, Unavailable | httpx2.TransportError):
        return "its router stopped"
    if isinstance(error, Overloaded) and call.key in (LIMITED, FLOODING):
        return "refused for its rate" if isinstance(error, RateLimited) else "refused for load"
    if isinstance(error, ModelNotFound) and call.case.model == CHANGING:
        return "refused for an unloaded adapter"
    if type(error) in (Overloaded, Unavailable):
        return type(error).__name__
    if isinstance(error, RequestFailed) and "replicas were lost" in str(error):
        return "three crashes"
    if isinstance(error, RequestFailed) and "died or hung while they decoded" in str(error):
        return "two crashes with its image"
    return f"WRONG: {error!r}"
