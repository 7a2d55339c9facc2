"""The paths that a terminal gives `/image`. test_client.py has the conversation."""

import re
import shlex

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from octavo import InvalidRequest
from octavo.chat_images import read_image, typed_path
from octavo_core.api.limits import MAX_IMAGE_BYTES
from tests.support.damage import (
    cases,
    texts_with,
)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "typed"),
    [
        ("my photo.png", "my photo.png"),
        ("my photo.png", "'~/my photo.png'"),
        ("my photo.png", '"HOME/my photo.png"'),
        ("my photo (1).png", r"~/my\ photo\ \(1\).png"),
        ("Ann's café.png", "~/Ann's café.png"),
        ("Ann's café.png", r"'Ann'\''s café.png'"),
        ("Ann's and Bo's.png", "Ann's and Bo's.png"),
        ("my café.png", "file://HOME/my%20caf%C3%A9.png"),
        ("~draft.png", "~draft.png"),
    ],
)
def test_a_path_is_found_as_it_is_typed_or_dropped(tmp_path, name, typed):
    (tmp_path / name).write_bytes(b"image")
    assert read_image(typed_path(typed.replace("HOME", str(tmp_path)))) == b"image"


def test_a_file_that_cannot_be_sent_is_refused_by_its_path(tmp_path):
    (tmp_path / "empty").touch()
    with (tmp_path / "large").open("wb") as file:
        file.truncate(MAX_IMAGE_BYTES + 1)
    reasons = {"empty": "is empty", "large": "is larger than 20 MiB", "~": "Is a directory"}
    for typed, reason in (reasons | {"missing": "No such file", "x" * 300: "too long"}).items():
        with pytest.raises(InvalidRequest, match=f"^{typed}: .*{reason}"):
            read_image(typed_path(typed))


TERMINALS = [
    str,
    lambda path: shlex.quote(str(path)),
    lambda path: re.sub(r"(\W)", r"\\\1", str(path)),
    lambda path: path.as_uri(),
]
FILE_NAMES = texts_with(" '\"\\%#~$&(\udce9")


@cases(0.5)
@given(FILE_NAMES, st.sampled_from(TERMINALS))
@example("caf\udce9", TERMINALS[-1])
def test_a_file_of_any_name_is_found_as_a_terminal_drops_it(tmp_path, name, spell):
    (path := tmp_path / f"{name}.png").write_bytes(b"image")
    try:
        assert read_image(typed_path(spell(path))) == b"image"
    finally:
        path.unlink()


@cases(0.5)
@given(
    st.lists(st.sampled_from([*"'\"\\ ~\0\udcff", "file://", "%00", "%ff", "missing", "x" * 300]))
)
@example(["file://", "%00"])
def test_a_path_that_leads_to_no_file_is_refused(pieces):
    with pytest.raises(InvalidRequest):
        read_image(typed_path("".join(pieces)))
