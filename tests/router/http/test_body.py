"""A JSON body is measured before it is parsed."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from octavo_core.api import json_size, limits
from octavo_core.errors import InvalidRequest
from router.http.body import parse_object


@given(st.lists(st.text('\\"[{,a', max_size=6), max_size=6), st.integers(1, 9))
def test_body_is_measured_exactly_before_it_is_parsed_whatever_its_strings_hold(texts, piece):
    sent = json.dumps({"texts": texts}).encode() + b" " * 10
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_size, "_SCAN_BYTES", piece)
        patch.setattr(limits, "MAX_BODY_PARTS", len(texts) + 3)
        assert parse_object(sent) == {"texts": texts}
        patch.setattr(limits, "MAX_BODY_PARTS", len(texts) + 2)
        patch.setattr(json, "loads", None)
        with pytest.raises(InvalidRequest, match="holds more than"):
            parse_object(sent)


@given(st.lists(st.text('\\"u0\x01aé🙂', max_size=8), max_size=6), st.integers(1, 9), st.booleans())
def test_only_ascii_strings_may_take_a_body_past_32_mib(texts, piece, escaped):
    sent = json.dumps(texts, ensure_ascii=escaped, separators=(",", ":")).encode()
    wide = "".join(each for each in texts if not each.isascii())
    size = len("[]") + max(0, len(texts) - 1)
    size += len(wide.encode("utf-16-le")) // 2 if escaped else len(wide.encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_size, "_SCAN_BYTES", piece)
        patch.setattr(limits, "MAX_BODY_PARTS", len(texts) + 1)
        patch.setattr(limits, "MAX_PLAIN_REQUEST_BYTES", size)
        json_size.check_json_size("body", sent)
        patch.setattr(limits, "MAX_PLAIN_REQUEST_BYTES", size - 1)
        with pytest.raises(InvalidRequest, match="outside its ASCII strings"):
            json_size.check_json_size("body", sent)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_large_body_is_read_as_a_small_one_is(encoding):
    document = {"é🙂": ['\\"\n\x00', 10**30, -0.1, 1e-320, None, True, {}]}
    text = json.dumps(document, ensure_ascii=False).ljust(9 << 20)
    assert parse_object(text.encode(encoding)) == document
    for fault in ("NaN", "1e999", '"\\ud800"', "[" * 70 + "1" + "]" * 70, "9" * 5000, "tru"):
        with pytest.raises(InvalidRequest):
            parse_object(text.replace("true", fault).encode(encoding))
