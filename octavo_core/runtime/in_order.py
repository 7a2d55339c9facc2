"""Work that runs side by side, and ends as if it had run in order."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

Item = TypeVar("Item")
T = TypeVar("T")


async def map_in_order(
    work: Callable[[Item], Awaitable[T]], items: Iterable[Item], at_once: int
) -> list[T]:
    """The error is that of the first item that has one. No work outlasts the call."""
    turns = asyncio.Semaphore(at_once)

    async def in_turn(item: Item) -> T:
        async with turns:
            return await work(item)

    tasks = [asyncio.create_task(in_turn(item)) for item in items]
    try:
        return [await task for task in tasks]
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
