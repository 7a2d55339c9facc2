"""The leader's lines to every rank and to every other node's launcher."""

import logging
import time
from queue import Empty, Queue
from typing import Any

from gpu_worker.multiproc.auth import Door
from gpu_worker.multiproc.channel import Kind, Line, Message, loading_patience
from gpu_worker.multiproc.node import Node, ReplicaBroken
from octavo_core.errors import StartupError
from octavo_core.settings.parallel import ParallelSettings

log = logging.getLogger(__name__)

_ACCEPT_SECONDS = 0.05
REMINDER_SECONDS = 30.0


class Members:
    def __init__(self, parallel: ParallelSettings, node: Node) -> None:
        self.ranks: dict[int, Line] = {}
        self.nodes: dict[int, Line] = {}
        self._parallel, self._node = parallel, node
        self._inbox: Queue[Message] = Queue()
        self._lines: list[Line] = []
        self._names: dict[Line, str] = {}  # of those that have said who they are
        self._meeting_port = 0

    def gather(self, door: Door, terms: dict[str, Any]) -> None:
        """Wait until all have called, however long a node takes to start, and let them begin."""
        reminder, patience = time.monotonic(), loading_patience(self._parallel.rank_timeout)
        while len(self.ranks) < self._parallel.ranks:
            for peer in door.admit(_ACCEPT_SECONDS):
                self._lines.append(Line(peer, self._inbox.put, patience))
            while message := self.next(0):
                if message.kind is Kind.HELLO:
                    self._admit(message, terms)
            if dead_rank := self._node.dead_rank():
                raise ReplicaBroken(dead_rank)
            absent = sorted(set(range(1, self._parallel.nnodes)) - set(self.nodes))
            if absent and time.monotonic() >= reminder:
                log.info("Waiting at %s port %d for nodes %s.", *door.address, absent)
                reminder += REMINDER_SECONDS
        for line in self._lines:
            if line not in self._names:
                line.close()
        for line in self.ranks.values():
            line.send_json(Kind.START, {"port": self._meeting_port})

    def declare_ready(self) -> None:
        for line in self._names:
            line.patience = self._parallel.rank_timeout
        for line in self.nodes.values():
            line.send(Kind.READY)

    def next(self, timeout: float | None) -> Message | None:
        """The next message that needs acting on. Raises once any member has failed."""
        while True:
            try:
                message = self._inbox.get(timeout=timeout)
            except Empty:
                return None
            if message.line not in self._names:
                if message.kind is Kind.HELLO:
                    return message
            elif message.kind is Kind.LOG:
                name, level, text = message.json()
                logging.getLogger(name).log(level, "%s", text)
            elif message.kind is Kind.FAILED:
                raise ReplicaBroken(message.text())
            elif message.kind is Kind.LOST:
                lost = f"{self._names[message.line]} {message.text()}."
                raise ReplicaBroken(self._node.dead_rank() or lost)
            else:
                return message

    def dismiss(self, failure: str | None = None) -> None:
        """End the replica. A rank exits when its line does, and launchers kill those that don't."""
        for line in self.nodes.values():
            line.send(Kind.FAILED if failure else Kind.STOP, (failure or "").encode())
        self._node.close()
        for line in self._lines:
            line.close()

    def _admit(self, hello: Message, terms: dict[str, Any]) -> None:
        try:
            caller = hello.json()
            role = "node" if "node" in caller else "rank"
            number, theirs = int(caller[role]), dict(caller.get("terms", {}))
        except (ValueError, TypeError, KeyError):
            hello.line.close()  # not one of ours
            return
        members = self.nodes if role == "node" else self.ranks
        if role == "node" and (reason := _objection(number, self.nodes, terms, theirs)):
            hello.line.send(Kind.FAILED, reason.encode())
            raise StartupError(reason)
        if number in members or number not in range(self._parallel.ranks):
            hello.line.close()
            return
        members[number] = hello.line
        self._names[hello.line] = f"{role.capitalize()} {number}"
        self._meeting_port = caller.get("port", self._meeting_port)
        if role == "node":
            hello.line.send(Kind.START)


def _objection(
    number: int, present: dict[int, Line], ours: dict[str, Any], theirs: dict[str, Any]
) -> str | None:
    if number in present:
        return f"Two nodes were started with --node-rank {number}."
    for term, value in ours.items():
        if theirs.get(term) != value:
            return (
                f"Nodes must agree on {term}, but node 0 has {value!r} and node {number} has "
                f"{theirs.get(term)!r}."
            )
    return None
