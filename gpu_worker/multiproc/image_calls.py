"""Images on a replica with several ranks. Each rank with a tower prepares every image, since the
request is yet to be placed on an attention rank."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from gpu_worker.engine import ImageStore
from gpu_worker.multiproc.calls import RankCalls
from gpu_worker.multiproc.channel import Channel
from octavo_core.pb import internal_pb2 as pb
from octavo_core.pb.ranks_pb2 import ImageAnswer, ImageCall, RankMessage
from octavo_core.protocol import codec
from octavo_core.protocol.images import ImageFile, ImageReply

_LOST = ImageReply(error="could not be decoded, as the replica has lost a rank", unavailable=True)


class RankImages(RankCalls[ImageReply]):
    """The executor's `ImageStore`."""

    def __init__(self, channels: Sequence[Channel]) -> None:
        def decode(reply: bytes) -> ImageReply:
            return codec.decode_image_reply(pb.ImageReply.FromString(reply))

        super().__init__(channels, "image_answer", decode, _LOST)

    def prepare(self, file: ImageFile) -> ImageReply:
        replies = self._call(
            lambda id: RankMessage(image_call=ImageCall(id=id, digest=file.digest, data=file.data))
        )
        return next((reply for reply in replies if reply.error), replies[0])


class ImageCallServer:
    """A rank's end."""

    def __init__(self, store: ImageStore, channel: Channel) -> None:
        self._store, self._channel = store, channel
        self._threads = ThreadPoolExecutor(4, "image")

    def start(self, call: ImageCall) -> None:
        self._threads.submit(self._answer, call)

    def _answer(self, call: ImageCall) -> None:
        reply = self._store.prepare(ImageFile(digest=call.digest, data=call.data))
        body = codec.encode_image_reply(reply).SerializeToString()
        self._channel.send(RankMessage(image_answer=ImageAnswer(id=call.id, reply=body)))
