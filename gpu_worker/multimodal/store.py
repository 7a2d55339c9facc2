"""A rank's `ImageStore`: decoded and resized images in host memory, until a step encodes them."""

import logging
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from threading import Lock

from gpu_worker.multimodal.pixels import BrokenImage, Pixels
from gpu_worker.platform.device import is_out_of_memory
from octavo_core.protocol.images import ImageFile, ImageReply

logger = logging.getLogger(__name__)


class _NoMemory(BrokenImage):
    pass


class PixelStore:
    def __init__(self, process: Callable[[bytes], Pixels], capacity: int) -> None:
        self._process = process
        self._room = capacity  # in bytes
        self._kept: OrderedDict[bytes, Pixels] = OrderedDict()  # least recently used first
        self._coming: dict[bytes, Future[Pixels]] = {}
        self._capacity = capacity
        self._lock = Lock()

    def prepare(self, file: ImageFile) -> ImageReply:
        try:
            return ImageReply(expansion=self.pixels(file).expansion)
        except BrokenImage as error:
            return ImageReply(error=str(error), unavailable=isinstance(error, _NoMemory))

    def pixels(self, file: ImageFile) -> Pixels:
        """Raises `BrokenImage`. Callers that want one image at once share the work."""
        with self._lock:
            if kept := self._kept.get(file.digest):
                self._kept.move_to_end(file.digest)
                return kept
            mine: Future[Pixels] = Future()
            coming = self._coming.setdefault(file.digest, mine)
        if coming is not mine:
            return coming.result()
        try:
            mine.set_result(pixels := self._make(file))
            self._keep(file.digest, pixels)
        except BaseException as error:
            # A new one, since this one's traceback holds the picture and would hold the future.
            mine.set_exception(type(error)(*error.args))
            raise
        finally:
            with self._lock:
                del self._coming[file.digest]
        return pixels

    def _make(self, file: ImageFile) -> Pixels:
        try:
            return self._process(file.data)
        except BrokenImage:
            raise
        except Exception as error:  # no image may end the replica
            if is_out_of_memory(error):
                raise _NoMemory("could not be decoded, as the worker is out of memory") from error
            logger.exception("An image could not be processed.")
            raise BrokenImage(f"could not be processed ({type(error).__name__})") from error

    def _keep(self, digest: bytes, pixels: Pixels) -> None:
        if pixels.nbytes > self._capacity:
            return
        with self._lock:
            self._kept[digest] = pixels
            self._room -= pixels.nbytes
            while self._room < 0:
                self._room += self._kept.popitem(last=False)[1].nbytes
