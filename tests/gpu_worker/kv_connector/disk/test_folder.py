"""Where the tier's files lie, and who may read them."""

import os
import stat

import pytest

from octavo_core.errors import StartupError
from tests.gpu_worker.kv_connector.disk.contents import found, keys, left, room_for, write

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")


@pytest.mark.parametrize("umask", [0, 0o277])
def test_only_its_owner_can_read_it(start, tmp_path, umask):
    before = os.umask(umask)
    try:
        left(start, keys(2), at=tmp_path / "a/b")
    finally:
        os.umask(before)
    modes = [stat.S_IMODE(each.stat().st_mode) for each in sorted(tmp_path.rglob("*"))]
    assert modes == [0o700, 0o700, 0o700, 0o600, 0o600]


def test_modes_that_were_loosened_are_mended(start, path):
    left(start, keys(2))
    path.chmod(0o755)
    for each in path.rglob("*"):
        each.chmod(0o777)
    start()
    assert not any(each.stat().st_mode & 0o077 for each in path.rglob("*"))


@pytest.mark.parametrize("given", ["~/my kv", "my kv", "./my kv/", "link", "link/../my kv"])
def test_every_spelling_of_a_path_is_the_same_folder(start, tmp_path, monkeypatch, given):
    left(start, keys(2), at=tmp_path / "my kv")
    (tmp_path / "link").symlink_to("my kv")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert found(start(at=given), keys(2)) == keys(2)


def private(path):
    path.mkdir(exist_ok=True)
    return path / f"octavo-kv-{os.geteuid()}"


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda path: path.write_text("notes"), "Not a directory"),
        (lambda path: path.symlink_to("nowhere"), "No such file"),
        (lambda path: path.mkdir() or path.chmod(0o777), "lets any user swap"),
        (lambda path: private(path).symlink_to(path.parent), "not a folder of this user's"),
        pytest.param(
            lambda path: path.mkdir() or os.chown(path, 4321, -1), "another user", marks=as_root
        ),
        pytest.param(
            lambda path: private(path).mkdir() or os.chown(private(path), 4321, -1),
            "not a folder of this user's",
            marks=as_root,
        ),
    ],
)
def test_a_path_that_is_wrong_or_unsafe_is_refused(start, path, spoil, reason):
    spoil(path)
    with pytest.raises(StartupError, match=f"--kv-disk-path {path} .*{reason}"):
        start()


def test_files_that_are_not_its_own_are_left_alone(start, path, tmp_path):
    private(path).mkdir()
    path.chmod(0o1777)
    theirs = [path / "v1-0123456789ab-01234567.blocks", private(path) / "a.index", tmp_path / "b"]
    for each in theirs:
        each.write_bytes(bytes(room_for(16)))
    (private(path) / theirs[0].name).symlink_to(theirs[2])
    write(start(), keys(40))
    assert [each.read_bytes() for each in theirs] == 3 * [bytes(room_for(16))]
    assert stat.S_IMODE(path.stat().st_mode) == 0o1777
