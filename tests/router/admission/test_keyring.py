import hashlib
import os

import pytest

from octavo_core.errors import StartupError, Unauthenticated
from router.admission.keyring import MAX_FILE_BYTES, Keyring


def text(secret):
    return f"keys:\n  - name: team\n    key: {secret}\n"


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "keys.yaml").write_text(text("old-secret"))
    return path


def keyring(path, *secrets):
    return Keyring(secrets, str(path), lambda _: None)


async def settle(ring, path):
    for _ in range(3):
        await ring.poll(str(path))


def test_keys_of_the_flag_work_beside_the_file_and_cannot_see_each_other(path):
    ring = keyring(path, "one", "two")
    assert [ring.find(each).name for each in ("one", "two", "old-secret")] == [
        "api-key-1",
        "api-key-2",
        "team",
    ]
    key = ring.find("two")
    assert key.tenant == hashlib.sha256(b"two").hexdigest()
    assert key.reads_fleet and not key.admin and key.best_priority is None


async def test_secret_that_kubernetes_swaps_in_replaces_the_old_one_for_the_same_tenant(tmp_path):
    def publish(folder, secret):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "keys.yaml").write_text(text(secret))
        os.utime(tmp_path / folder / "keys.yaml", (0, 0))  # the same size and time
        (tmp_path / "..data_tmp").symlink_to(folder)
        (tmp_path / "..data_tmp").rename(tmp_path / "..data")

    publish("..1", "old-secret")
    (path := tmp_path / "keys.yaml").symlink_to("..data/keys.yaml")
    ring = keyring(path)
    before = ring.find("old-secret")
    publish("..2", "new-secret")
    await settle(ring, path)
    assert ring.find("new-secret") == before
    with pytest.raises(Unauthenticated):
        ring.find("old-secret")


BREAKS = {
    "No such file": lambda path: path.unlink(),
    "it is empty": lambda path: path.write_text(""),
    "line 4, column 1": lambda path: path.write_text(text('"new-secret')),
    "in the middle of a line": lambda path: path.write_text(text("old-secret")[:-5]),
    "not UTF-8": lambda path: path.write_bytes(text("new-sécret").encode("latin-1")),
    "larger than": lambda path: path.write_text("#" * (MAX_FILE_BYTES + 1)),
    "not a regular file": lambda path: (path.unlink(), os.mkfifo(path)),
}


@pytest.mark.parametrize("fault", BREAKS)
@pytest.mark.parametrize("mended", ["old-secret", "new-secret"])
async def test_broken_file_keeps_the_old_keys_and_is_logged_once(path, caplog, fault, mended):
    ring = keyring(path)
    BREAKS[fault](path)
    await settle(ring, path)
    assert ring.find("old-secret").name == "team"
    assert fault in ring.error and str(path) in ring.error
    assert caplog.text.count(fault) == 1 and "-secret" not in caplog.text

    path.unlink(missing_ok=True)
    path.write_text(text(mended))
    await settle(ring, path)
    assert ring.find(mended).name == "team" and not ring.error


def test_missing_file_stops_the_start(path):
    path.unlink()
    with pytest.raises(StartupError, match=r"Cannot use --api-keys-file .*: No such file"):
        keyring(path)


async def test_file_is_not_used_while_it_is_being_written(path):
    ring = keyring(path)
    path.write_text(text("new"))
    await ring.poll(str(path))
    with pytest.raises(Unauthenticated):
        ring.find("new")


async def test_number_that_ends_the_file_can_lose_a_digit(path):
    path.write_text(text("secret") + "    requests_per_minute: 600")
    ring = keyring(path)
    path.write_text(path.read_text()[:-1])
    await settle(ring, path)
    assert ring.find("secret").rates.requests_per_minute == 60


async def test_removing_the_last_key_closes_the_server(path):
    ring = keyring(path)
    path.write_text("keys: []\n")
    await settle(ring, path)
    for secret in (None, "old-secret"):
        with pytest.raises(Unauthenticated):
            ring.find(secret)
