"""Calls from the executor's threads to some ranks, each of which answers beside its steps."""

from collections.abc import Callable, Sequence
from itertools import count
from threading import Condition
from typing import Generic, TypeVar

from gpu_worker.multiproc.channel import Channel
from octavo_core.pb.ranks_pb2 import RankMessage

Reply = TypeVar("Reply")


class RankCalls(Generic[Reply]):
    """It needs nothing of the thread that launches plans."""

    def __init__(
        self, channels: Sequence[Channel], field: str, decode: Callable[[bytes], Reply], lost: Reply
    ) -> None:
        """Answers come in that `field` of a message. `lost` stands for those that never will."""
        self._channels, self._field, self._decode, self._lost = channels, field, decode, lost
        self._ids = count()
        self._replies: dict[int, dict[Channel, Reply]] = {}  # by call
        self._broken = False
        self._arrived = Condition()

    def take(self, channel: Channel, message: RankMessage) -> bool:
        """Sees every message, in the thread of its channel. Returns whether it has used it up."""
        if message.WhichOneof("kind") == self._field:
            answer = getattr(message, self._field)
            with self._arrived:
                if (replies := self._replies.get(answer.id)) is not None:
                    replies[channel] = self._decode(answer.reply)
                self._arrived.notify_all()
            return True
        if (message.lost or message.failed) and channel in self._channels:
            self.close()
        return False

    def close(self) -> None:
        with self._arrived:
            self._broken = True
            self._arrived.notify_all()

    def _call(self, message_of: Callable[[int], RankMessage]) -> list[Reply]:
        """`message_of` is given the call's id."""
        with self._arrived:
            replies = self._replies[call_id := next(self._ids)] = {}
            try:
                message = message_of(call_id)
                for channel in self._channels:
                    channel.send(message)
                self._arrived.wait_for(lambda: self._broken or len(replies) == len(self._channels))
            finally:
                del self._replies[call_id]
        return [replies.get(channel, self._lost) for channel in self._channels]
