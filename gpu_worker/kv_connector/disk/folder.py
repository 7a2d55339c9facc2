"""The private folder inside --kv-disk-path, and the files of the stores that share it.

A *store* is one rank's pair of files, and its rank holds a lock on it while it runs:

    v1-LAYOUT-TAG.index    a header, and then a record for each slot
    v1-LAYOUT-TAG.blocks   the slots

Every file is reached through the open folder and no link is followed, so nobody can redirect a
write by renaming something above it. Files with other names are never touched.
"""

import errno
import fcntl
import json
import os
import re
import stat
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpu_worker.kv_connector.entries import Bytes
from octavo_core.errors import StartupError

HEADER_BYTES = 8192
INDEX, BLOCKS = ".index", ".blocks"
_FILE = re.compile(r"(v\d+-[0-9a-f]{12}-[0-9a-f]{8})\.(index|blocks)")
_MAX_BESIDE = 200  # which fit in the header
# These say that the path is wrong. Other errors are the disk's, and may pass.
_BAD_PATH = {
    *(errno.EACCES, errno.EPERM, errno.ENOENT, errno.EEXIST),
    *(errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG),
}


class File:
    """It closes with its last user, who may be a thread that is stuck in it."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False

    def stat(self) -> os.stat_result:
        return os.fstat(self.descriptor)

    def read_into(self, buffer: Bytes, offset: int) -> int:
        """Returns how many bytes there were."""
        done = 0
        while done < len(buffer):
            if not (count := os.preadv(self.descriptor, [buffer[done:].data], offset + done)):
                break
            done += count
        return done

    def write(self, data: Bytes | bytes, offset: int) -> None:
        view = memoryview(data) if isinstance(data, bytes) else data.data
        while view:
            count = os.pwrite(self.descriptor, view, offset)
            view, offset = view[count:], offset + count

    def cut_to(self, size: int) -> None:
        if self.stat().st_size > size:
            os.ftruncate(self.descriptor, size)

    def try_lock(self, kind: int = fcntl.LOCK_EX) -> bool:
        try:
            fcntl.flock(self.descriptor, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def unlock(self) -> None:
        """Closing would not do, if the process has forked."""
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)


class Header(NamedTuple):
    budget: int
    # By store that has run beside this one: the seconds that this one has since run without it.
    beside: Mapping[str, int]

    def encode(self) -> bytes:
        beside = dict(sorted(self.beside.items(), key=lambda each: each[1])[:_MAX_BESIDE])
        return json.dumps({"budget": self.budget, "beside": beside}).encode().ljust(HEADER_BYTES)

    @staticmethod
    def of(index: File) -> "Header":
        try:
            found = json.loads(os.pread(index.descriptor, HEADER_BYTES, 0))
            beside = {name: int(seconds) for name, seconds in found["beside"].items()}
            return Header(int(found["budget"]), beside)
        except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
            return Header(0, {})


class Sighting(NamedTuple):
    """A store, as any rank sees it."""

    name: str
    size: int
    changed: float
    in_use: bool
    header: Header


class Folder:
    def __init__(self, path: Path) -> None:
        """Raises `StartupError` if the path cannot be used, and `OSError` if the disk cannot."""
        self._path = path / f"octavo-kv-{os.geteuid()}"
        try:
            _make_folders(path)
            given = File(os.open(path, os.O_RDONLY | os.O_DIRECTORY))
            if not os.path.ismount(path.resolve()):  # whoever mounts a volume means it to be used
                _refuse_if_exposed(path, given.stat())
            with suppress(FileExistsError):
                os.mkdir(self._path.name, 0o700, dir_fd=given.descriptor)
            self._folder = self._open_private(given)
        except OSError as error:
            if error.errno not in _BAD_PATH:
                raise
            raise _refusal(path, f"cannot be used as a folder ({error.strerror})") from None

    def open(self, name: str, *, writes: bool = False) -> File:
        mode = os.O_RDWR | os.O_CREAT if writes else os.O_RDONLY
        flags = mode | os.O_NOFOLLOW | os.O_NONBLOCK
        file = File(os.open(name, flags, 0o600, dir_fd=self._folder.descriptor))
        if not stat.S_ISREG(file.stat().st_mode):
            raise OSError(errno.EINVAL, f"{name} is not a file")
        if writes:
            os.fchmod(file.descriptor, 0o600)
        return file

    def has(self, name: str, file: File) -> bool:
        """Whether --kv-disk-path still leads to it."""
        try:
            return os.path.samestat((self._path / name).lstat(), file.stat())
        except (FileNotFoundError, NotADirectoryError):
            return False

    def free(self) -> int:
        """The bytes that the disk has left."""
        found = os.fstatvfs(self._folder.descriptor)
        return found.f_bavail * found.f_frsize

    def survey(self) -> list[Sighting]:
        files: dict[str, list[os.stat_result]] = {}
        with os.scandir(self._folder.descriptor) as entries:
            for entry in entries:
                match = _FILE.fullmatch(entry.name)
                if match and entry.is_file(follow_symlinks=False):
                    with suppress(FileNotFoundError):
                        found = entry.stat(follow_symlinks=False)
                        files.setdefault(match[1], []).append(found)
        return [self._sight(name, found) for name, found in files.items()]

    def remove(self, name: str) -> None:
        """Unless a rank has taken it since the survey."""
        with suppress(FileNotFoundError):
            index = self.open(name + INDEX)
            if not index.try_lock(fcntl.LOCK_SH):  # NFS gives a reader no exclusive lock
                return
        for suffix in (BLOCKS, INDEX):
            with suppress(FileNotFoundError):
                os.unlink(name + suffix, dir_fd=self._folder.descriptor)

    def _sight(self, name: str, files: list[os.stat_result]) -> Sighting:
        in_use, header = False, Header(0, {})
        with suppress(FileNotFoundError):
            index = self.open(name + INDEX)
            in_use = not index.try_lock(fcntl.LOCK_SH)
            index.unlock()
            header = Header.of(index)
        size, changed = sum(each.st_size for each in files), max(each.st_mtime for each in files)
        return Sighting(name, size, changed, in_use, header)

    def _open_private(self, given: File) -> File:
        name = self._path.name
        found = os.stat(name, dir_fd=given.descriptor, follow_symlinks=False)
        if stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid():
            if ~found.st_mode & 0o700:  # a umask can leave it closed even to us
                os.chmod(name, 0o700, dir_fd=given.descriptor)
            flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
            folder = File(os.open(name, flags, dir_fd=given.descriptor))
            if os.path.samestat(folder.stat(), found):
                os.fchmod(folder.descriptor, 0o700)
                return folder
        raise _refusal(self._path.parent, f"holds {name}, which is not a folder of this user's")


def _make_folders(path: Path) -> None:
    for folder in [*reversed(path.parents), path]:
        if not folder.exists():
            with suppress(FileExistsError):
                folder.mkdir(0o700)
                folder.chmod(0o700)


def _refuse_if_exposed(path: Path, found: os.stat_result) -> None:
    if found.st_uid not in (0, os.geteuid()):
        raise _refusal(path, "belongs to another user; give a folder of this user's own")
    if found.st_mode & stat.S_IWOTH and not found.st_mode & stat.S_ISVTX:
        raise _refusal(path, "lets any user swap what is in it; run `chmod o-w` on it")


def _refusal(path: Path, reason: str) -> StartupError:
    return StartupError(f"--kv-disk-path {path} {reason}.")
