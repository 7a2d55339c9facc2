"""Files of keys that YAML's and JSON's own writers make, and damaged ones."""

import hashlib
import json
import string
from functools import partial

import yaml
from hypothesis import example, given
from hypothesis import strategies as st

from router.admission.keys_file import BadKeysFile, parse_keys
from tests.support.damage import cases, edited, refused_only_with, spliced

SECRET = "sk-hidden"
SOUND = {
    "keys": [
        {"name": "a", "key": [SECRET], "weight": 2.5, "admin": True, "best_priority": -1},
        {"name": "b", "sha256": "0f" * 32, "requests_per_minute": 60, "tokens_per_minute": 9},
    ]
}
SYNTAX = [b"&a ", b"*a", b"<<: ", b"? ", b"- ", b": ", b"!!set ", b"---\n", b"\n", b"[", b"{", b"'"]
WRITERS = [
    json.dumps,
    partial(json.dumps, indent="\t", ensure_ascii=False),
    yaml.safe_dump,
    partial(yaml.safe_dump, default_flow_style=True, allow_unicode=True),
]
ENTRIES = st.fixed_dictionaries(
    {
        "name": st.text(min_size=1, max_size=64)
        .map(str.strip)
        .filter(lambda name: name.isprintable() and name),
        "key": st.text(string.printable[:94].replace("{", ""), min_size=1)
        | st.sampled_from(["0123", "1e3", "no", "null", "~", "1_0", "0x1f", "2020-01-01"]),
    },
    optional={
        "weight": st.floats(0.001, 1000),
        "admin": st.booleans(),
        "best_priority": st.integers(-(2**31), 2**31 - 1),
        "requests_per_minute": st.integers(1, 10**12),
        "tokens_per_minute": st.integers(1, 10**12),
    },
)


@cases(0.5)
@given(
    st.lists(ENTRIES, max_size=3, unique_by=(lambda each: each["name"], lambda each: each["key"])),
    st.sampled_from(WRITERS),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n"]),
)
@example([{"name": "😀", "key": "a"}], json.dumps, "utf-8", "\n")
def test_keys_come_back_however_they_were_saved(entries, write, encoding, newline):
    keys = parse_keys(write({"keys": entries}).replace("\n", newline).encode(encoding), {})
    assert len(keys) == len(entries)
    for entry in entries:
        key = keys[hashlib.sha256(entry["key"].encode()).digest()]
        found = {name: getattr(key, name) for name in ("name", "weight", "admin", "best_priority")}
        defaults = {"weight": 1, "admin": False, "best_priority": 0} | dict.fromkeys(
            key.rates._fields
        )
        assert found | key.rates._asdict() | {"key": entry["key"]} == defaults | entry


@cases(1)
@given(
    edited(SOUND).map(json.dumps).map(str.encode) | spliced(yaml.safe_dump(SOUND).encode(), SYNTAX)
)
def test_a_damaged_file_is_read_or_refused_without_showing_a_secret(content):
    with refused_only_with():
        try:
            parse_keys(content, {})
        except BadKeysFile as error:
            assert "hidden" not in str(error)
