import hashlib
import json
import re

import pytest
import yaml

from router.admission.keys_file import BadKeysFile, parse_keys
from router.keys import Key, Rates, digest_of
from tests.support.programs import ROOT

SECRET = "sk-hush"
CLEAN = """\
keys:
  - name: search
    key: sk-one
    weight: 2.5
    requests_per_minute: 600
    tokens_per_minute: 200000
    best_priority: -5
  - name: ops
    key: [sk-two, "0123"]
    admin: true
"""
SEARCH = Key(
    name="search", tenant="name:search", weight=2.5, best_priority=-5, rates=Rates(600, 200_000)
)
OPS = Key(name="ops", tenant="name:ops", best_priority=0, admin=True, reads_fleet=True)
KEYS = {digest_of("sk-one"): SEARCH, digest_of("sk-two"): OPS, digest_of("0123"): OPS}
HASHED = hashlib.sha256(b"sk-one").hexdigest().upper()

SAVED = {
    "clean": CLEAN.encode(),
    "Notepad": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "PowerShell": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "no last line end": CLEAN.rstrip().encode(),
    "trailing spaces": CLEAN.replace("\n", " \t\n").encode(),
    "tabs": CLEAN.replace("  ", "\t").encode(),
    "comments": f"---\n# Équipes\n\n{CLEAN}\n\n".encode(),
    "JSON": json.dumps(yaml.safe_load(CLEAN), indent="\t").encode(),
    "JSON on a line": json.dumps(yaml.safe_load(CLEAN), separators=(",", ":")).encode(),
    "a secret that looks like a number": CLEAN.replace('"0123"', "0123").encode(),
    "quoted values": CLEAN.replace("600", "'600'").replace("true", '"True"').encode(),
    "as Helm writes a number": CLEAN.replace("200000", "2e+05").encode(),
    "null": (CLEAN + "    weight: null\n").encode(),
    "hashed": CLEAN.replace("key: sk-one", f"sha256: {HASHED}").encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_file_as_people_save_it_gives_the_same_keys(form):
    assert parse_keys(SAVED[form], {}) == KEYS


def entry(more):
    return f"keys:\n  - name: a\n    key: {SECRET}\n{more}\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing\n", "it is empty"),
        (f"{SECRET}\n", "line 1, column 1: a mapping is needed"),
        (f"{SECRET}: a\n", "line 1, column 1: this field is unknown"),
        ("keys:\n", "keys must be a list"),
        (f'keys:\n  - key: "{SECRET}\n', "line 3, column 1: it is not valid YAML"),
        (f"keys:\n  - key: *{SECRET}\n", "line 2, column 10: it is not valid YAML"),
        (f"keys:\n  - name: {SECRET}\n", "line 2, column 5: a key needs its secret"),
        (f"keys:\n  - key: {SECRET}\n", "line 2, column 5: a key needs a name"),
        (f'keys:\n  - {{name: "a\\nb", key: {SECRET}}}', "line 2, column 12: a key needs a name"),
        (f"keys:\n  - {{name: a, key: {SECRET} x}}", "key must be printable ASCII with no spaces"),
        ("keys:\n  - name: a\n    key:\n", "key must be printable ASCII"),
        ("keys:\n  - name: a\n    key: ${KEY}\n", "no variable is filled in"),
        (entry(f"    sha256: {SECRET}"), "line 4, column 13: sha256 must be 64 hexadecimal"),
        (entry("    wieght: 2"), "line 4, column 5: this field is unknown; .* weight"),
        (entry(f"    key: {SECRET}2"), "line 4, column 5: key is given twice"),
        (entry("    weight: 0"), "line 4, column 13: weight must be a number from 0.001 to 1000"),
        (entry("    weight: nan"), "weight must be a number"),
        (entry("    weight: 1,5"), "weight must be a number"),
        (entry("    requests_per_minute: 0"), "requests_per_minute must be a whole number"),
        (entry("    requests_per_minute:"), "requests_per_minute must be a whole number"),
        (entry("    tokens_per_minute: 200.000"), "in plain digits"),
        (entry("    tokens_per_minute: inf"), "in plain digits"),
        (entry(f"    admin: {SECRET}"), "admin must be true or false"),
        (entry("  - {name: a, key: b}"), "line 4, column 5: an earlier key has this name"),
        (entry(f"  - {{name: b, key: {SECRET}}}"), "line 4, column 5: .* has this secret"),
        (entry("  - {name: b, key: of-the-flag}"), "--api-key, has this secret"),
        (entry("  - {name: api-key-1, key: b}"), "an earlier key has this name"),
        (entry('    weight: "\\UFFFFFFFF"'), "it is not valid YAML"),
        ("[" * 600, "it is not valid YAML"),
    ],
    ids=lambda value: value[-30:],
)
def test_fault_is_named_by_its_place_and_quotes_nothing(text, message):
    taken = {digest_of("of-the-flag"): Key(name="api-key-1", tenant="t")}
    with pytest.raises(BadKeysFile, match=message) as raised:
        parse_keys(text.encode(), taken)
    assert "hush" not in str(raised.value)


def test_example_in_the_docs_loads():
    [example] = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/keys.md").read_text(), re.DOTALL)
    assert {key.name for key in parse_keys(example.encode(), {}).values()} == {"search", "ops"}
