"""The keys in force: those of --api-key, and the last good ones of --api-keys-file."""

import asyncio
import logging
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from octavo_core.errors import StartupError, Unauthenticated
from router.admission.keys_file import BadKeysFile, parse_keys
from router.keys import ANONYMOUS, Key, digest_of

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.5
MAX_FILE_BYTES = 1 << 20


class Keyring:
    def __init__(
        self, secrets: Sequence[str], path: str | None, on_change: Callable[[Collection[Key]], None]
    ) -> None:
        """`on_change` is given all the keys, now and whenever they change."""
        self.error = ""  # why the file as it now stands is not in force
        self._path = path
        self._on_change = on_change
        self._is_open = not secrets and path is None
        # A tenant is the same on every router, in whatever order it was given the secrets.
        self._fixed = {
            digest: Key(name=f"api-key-{number}", tenant=digest.hex(), reads_fleet=True)
            for number, digest in enumerate(dict.fromkeys(map(digest_of, secrets)), 1)
        }
        self._content = self._last_read = self._refused = b""
        try:
            self._content = b"" if path is None else _read(path)
            self._use({} if path is None else parse_keys(self._content, self._fixed))
        except BadKeysFile as error:
            raise StartupError(self._describe(error)) from None

    def find(self, secret: str | None) -> Key:
        if self._is_open:
            return ANONYMOUS
        if not secret:
            raise Unauthenticated("An API key is needed: send `Authorization: Bearer KEY`.")
        # Looked up by its digest, so the time taken tells nothing of any secret.
        if (key := self._keys.get(digest_of(secret))) is None:
            raise Unauthenticated("The API key is not valid.")
        return key

    async def run(self) -> None:
        """Follow the file by its path, which also sees a symlink that was swapped."""
        while self._path is not None:
            await asyncio.sleep(POLL_SECONDS)
            await self.poll(self._path)

    async def poll(self, path: str) -> None:
        try:
            content = await asyncio.to_thread(_read, path)
            before, self._last_read = self._last_read, content
            if content == self._content:
                self._recover()
            elif content == before:  # or it may still be being written
                await self._load(content)
        except BadKeysFile as fault:
            if (error := self._describe(fault)) != self.error:
                logger.error("%s The last good keys stay in force.", error)
            self.error = error

    async def _load(self, content: bytes) -> None:
        if self.error and content and content == self._refused:
            return
        self._refused = content
        if _is_cut_short(content, self._content):
            raise BadKeysFile("it stops in the middle of a line; if it is whole, end that line")
        self._use(await asyncio.to_thread(parse_keys, content, self._fixed))
        self._content, self._refused, self.error = content, b"", ""

    def _recover(self) -> None:
        if self.error:
            logger.info("%s is as it was when it was last loaded.", self._path)
        self._refused, self.error = b"", ""

    def _use(self, from_file: dict[bytes, Key]) -> None:
        self._keys = self._fixed | from_file
        self._on_change({ANONYMOUS} if self._is_open else set(self._keys.values()))
        if self._path is not None:
            count = len(set(from_file.values()))
            logger.info("Loaded %d API key%s from %s.", count, "s" * (count != 1), self._path)

    def _describe(self, fault: BadKeysFile) -> str:
        return f"Cannot use --api-keys-file {self._path}: {fault}."


def _read(path: str) -> bytes:
    try:
        if Path(path).exists() and not Path(path).is_file():  # a pipe could block for ever
            raise BadKeysFile("it is not a regular file")
        with Path(path).open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise BadKeysFile(error.strerror) from None
    if len(content) > MAX_FILE_BYTES:
        raise BadKeysFile(f"it is larger than {MAX_FILE_BYTES} bytes")
    return content


def _is_cut_short(content: bytes, whole: bytes) -> bool:
    """YAML that breaks off in a secret is still valid, and would make a short secret of it."""
    if not content.strip() or not whole.startswith(content) or content.endswith(b"\n"):
        return False
    lost = whole[len(content) :]
    if lost.strip().isdigit() and re.search(rb"(_minute|weight|priority): *[-.\d]+$", content):
        return False  # the last number has lost a zero, in an editor that adds no line end
    return bool(lost.splitlines()[0].strip())
