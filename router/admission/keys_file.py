"""The format of --api-keys-file.

It is read as YAML's nodes, not as values. So a fault has a line, a field given twice is noticed,
and a secret such as 0123 stays as it was typed. No error quotes the file, where any word
could be a misplaced secret.
"""

import json
import math
import re
from collections.abc import Mapping

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from octavo_core.api.limits import INT32_MAX
from router.keys import Key, Rates, digest_of

MIN_WEIGHT, MAX_WEIGHT = 0.001, 1000.0
MAX_RATE = 10**12
MAX_NAME_CHARS = 64

_FIELDS = ("name", "key", "sha256", "weight", *Rates._fields, "best_priority", "admin")
_NULL = "tag:yaml.org,2002:null"


class BadKeysFile(Exception):
    """Its message can follow the file's name, and holds no secret."""


def parse_keys(content: bytes, taken: Mapping[bytes, Key]) -> dict[bytes, Key]:
    """The file's keys by the digest of each secret. `taken` are those of --api-key."""
    keys = dict(taken)
    names = {key.name for key in taken.values()}
    for node in _entries(content):
        entry = _Entry(node)
        if entry.name in names:
            raise _fault(node, "an earlier key has this name")
        names.add(entry.name)
        key = entry.key()
        for digest in entry.digests():
            if keys.setdefault(digest, key) is not key:
                raise _fault(node, "an earlier key, or --api-key, has this secret")
    return {digest: key for digest, key in keys.items() if digest not in taken}


def _entries(content: bytes) -> list[Node]:
    try:
        text = content.decode(json.detect_encoding(content))
        root = yaml.compose(text.expandtabs(2), yaml.SafeLoader)  # JSON may be indented by tabs
    except UnicodeError:
        raise BadKeysFile("it is not UTF-8") from None
    except Exception as error:  # not always a YAMLError, and its text quotes the file
        mark = getattr(error, "problem_mark", None)
        where = f"{_place(mark)}: " if mark else ""
        raise BadKeysFile(f"{where}it is not valid YAML or JSON") from None
    if root is None:
        raise BadKeysFile("it is empty")
    listed = _fields_of(root, ("keys",)).get("keys")
    if not isinstance(listed, SequenceNode):
        raise _fault(listed or root, "keys must be a list")
    return list(listed.value)


def _fields_of(node: Node, known: tuple[str, ...]) -> dict[str, Node]:
    allowed = f"the fields here are: {', '.join(known)}"
    if not isinstance(node, MappingNode):
        raise _fault(node, f"a mapping is needed; {allowed}")
    fields = {}
    for name, value in node.value:
        if name.value not in known:
            raise _fault(name, f"this field is unknown; {allowed}")
        if name.value in fields:
            raise _fault(name, f"{name.value} is given twice")
        fields[name.value] = value
    # An explicit null is as good as no field. A blank may be a value that is still to come.
    return {name: value for name, value in fields.items() if value.tag != _NULL or not value.value}


def _fault(node: Node, reason: str) -> BadKeysFile:
    return BadKeysFile(f"{_place(node.start_mark)}: {reason}")


def _place(mark: yaml.Mark) -> str:
    return f"line {mark.line + 1}, column {mark.column + 1}"


def _text(node: Node | None) -> str:
    text: str = node.value.strip() if isinstance(node, ScalarNode) and node.tag != _NULL else ""
    # JSON spells an emoji as two escapes, which YAML leaves apart.
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


class _Entry:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._fields = _fields_of(node, _FIELDS)
        self.name = _text(self._fields.get("name"))
        if not (0 < len(self.name) <= MAX_NAME_CHARS and self.name.isprintable()):
            reason = f"a key needs a name of 1 to {MAX_NAME_CHARS} printable characters"
            raise _fault(self._fields.get("name", node), reason)

    def key(self) -> Key:
        admin = self._admin()
        return Key(
            name=self.name,
            tenant=f"name:{self.name}",  # so that a new secret keeps the share and the cache
            weight=self._weight(),
            best_priority=self._integer("best_priority", -INT32_MAX - 1, INT32_MAX) or 0,
            admin=admin,
            reads_fleet=admin,
            rates=Rates(*(self._integer(field, 1, MAX_RATE) for field in Rates._fields)),
        )

    def digests(self) -> list[bytes]:
        digests = []
        for node in self._listed("key"):
            if not re.fullmatch(r"[!-~]+", secret := _text(node)):
                raise self._must("key", "be printable ASCII with no spaces", node)
            if re.fullmatch(r"\$\{.*\}|\{\{.*\}\}", secret):
                raise self._must("key", "be the secret itself: no variable is filled in", node)
            digests.append(digest_of(secret))
        for node in self._listed("sha256"):
            if not re.fullmatch(r"[0-9a-fA-F]{64}", _text(node)):
                raise self._must("sha256", "be 64 hexadecimal digits", node)
            digests.append(bytes.fromhex(_text(node)))
        if not digests:
            raise _fault(self._node, "a key needs its secret, in key or sha256")
        return digests

    def _listed(self, field: str) -> list[Node]:
        if (node := self._fields.get(field)) is None:
            return []
        return list(node.value) if isinstance(node, SequenceNode) else [node]

    def _number(self, field: str) -> float:
        try:
            return float(_text(self._fields[field]))
        except ValueError:
            return math.nan

    def _weight(self) -> float:
        weight = self._number("weight") if "weight" in self._fields else 1.0
        if not MIN_WEIGHT <= weight <= MAX_WEIGHT:
            raise self._must("weight", f"be a number from {MIN_WEIGHT:g} to {MAX_WEIGHT:g}")
        return weight

    def _integer(self, field: str, least: int, most: int) -> int | None:
        if field not in self._fields:
            return None
        number = self._number(field)
        # In much of the world, 200.000 is not 200.
        is_grouped = re.search(r"\.\d{3}$", _text(self._fields[field]))
        if is_grouped or not (least <= number <= most and number.is_integer()):
            raise self._must(field, f"be a whole number from {least} to {most}, in plain digits")
        return int(number)

    def _admin(self) -> bool:
        word = _text(self._fields["admin"]).lower() if "admin" in self._fields else "false"
        if word not in yaml.SafeLoader.bool_values:
            raise self._must("admin", "be true or false")
        return bool(yaml.SafeLoader.bool_values[word])

    def _must(self, field: str, rule: str, node: Node | None = None) -> BadKeysFile:
        return _fault(node or self._fields[field], f"{field} must {rule}")
