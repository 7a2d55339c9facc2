"""Data URLs, the entries of --allowed-media-domains, and the measuring of gRPC requests."""

import base64
from unittest.mock import patch
from urllib.parse import quote, quote_from_bytes, urlsplit

import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from octavo_core.api import limits
from octavo_core.api.call import ImagePrompt
from octavo_core.errors import InvalidRequest
from octavo_core.frontend.grpc_size import check_size
from octavo_core.frontend.image_fetch import ImageFetcher
from octavo_core.frontend.image_sources import image_sources
from octavo_core.pb import inference_pb2 as pb
from tests.support.damage import cases, refused_only_with, spliced


def joined(*pieces, most=8):
    return st.lists(st.sampled_from(pieces), max_size=most).map("".join)


def source_of(url):
    [source] = image_sources(ImagePrompt("", (url,)), None)
    return source


SPELLINGS = [
    lambda file: ";base64," + base64.b64encode(file).decode(),
    lambda file: ";BASE64," + base64.urlsafe_b64encode(file).decode().rstrip("="),
    lambda file: ";base64," + base64.encodebytes(file).decode().replace("\n", "\r\n"),
    lambda file: ";base64," + quote(base64.encodebytes(file), safe=""),
    lambda file: "," + quote_from_bytes(file),
]


@cases(0.5)
@given(
    st.binary(max_size=200),
    st.sampled_from([1, 1, 400]),
    joined("image/png", ";charset=utf-8", ";name=a%20b.png", " ", most=3),
    st.sampled_from(SPELLINGS),
)
def test_a_data_url_gives_its_file_in_any_spelling(tail, repeats, media_type, spell):
    file = b"\x89PNG" + tail * repeats
    assert source_of(f"data:{media_type}{spell(file)}").data == file


@cases(1)
@given(
    joined("data:", "data:;base64,", "https://", most=2),
    joined(*",%=-+/ \né\ud800\0", "QQ", "A", "%4", "%41", "base64"),
)
def test_any_text_is_an_image_or_a_url_or_is_refused(start, rest):
    with refused_only_with(InvalidRequest):
        source = source_of(start + rest)
        assert bool(source.data) != bool(source.url.encode())


HOSTS = st.sampled_from(
    ["a.test", "b.a.test", "aa.test", "a.test.b.test", "192.0.2.1", "[2001:db8::1]"]
)
PORTS = st.sampled_from(["", ":80", ":443", ":8443"])
URL_PARTS = *"/\\@:#?.[]% \t\0ßé\ud800", "a.test", "b.test", "80", "99999", "%2e", "xn--", "::1"


def checked(domains, url):
    """Only the check that comes before any connection."""
    with patch("octavo_core.frontend.image_fetch._tls_context"):
        fetcher = ImageFetcher(domains)
    return fetcher._checked("image", url)


@cases(0.5)
@given(
    st.lists(st.tuples(HOSTS, PORTS), max_size=3),
    st.sampled_from(["http", "https"]),
    HOSTS,
    PORTS,
    st.booleans(),
)
def test_a_url_is_allowed_only_by_its_own_host_and_port(entries, scheme, host, port, upper):
    domains = [each.upper() if upper else each for each in map("".join, entries)]
    url, meant = f"{scheme}://{host}{port}/a.png", port or {"http": ":80", "https": ":443"}[scheme]
    if {(host, ""), (host, meant)} & set(entries):
        assert checked(domains, url).host == urlsplit(url).hostname
    else:
        with pytest.raises(InvalidRequest, match="not among --allowed-media-domains"):
            checked(domains, url)


@cases(1)
@given(joined(*URL_PARTS, most=4), joined(*URL_PARTS, most=4), joined(*URL_PARTS, most=4))
def test_no_odd_entry_or_url_leads_to_a_host_that_was_not_named(entry, before, after):
    with refused_only_with(InvalidRequest):
        url = checked(["a.test", f"c.test{entry}"], f"http://{before}a.test{after}")
        assert url.raw_host == b"a.test" and not url.userinfo


PARTS = st.one_of(
    st.fixed_dictionaries({"image": st.binary(max_size=200)}),
    *(st.fixed_dictionaries({name: st.text(max_size=200)}) for name in ("text", "image_url")),
)
REQUESTS = st.builds(
    lambda messages, stops, priority: pb.GenerateRequest(
        chat={"messages": [{"parts": parts} for parts in messages]},
        sampling={"stop_token_ids": stops, "temperature": 0.5},
        priority=priority,
    ),
    st.lists(st.lists(PARTS, max_size=3), max_size=3),
    st.lists(st.integers(0, 2**31 - 1), max_size=3),
    st.integers(-(2**31), 2**31 - 1),
)


def fields_in(message):
    """As protobuf's own parser has them. A packed list of numbers is one field."""
    count = 0
    for field, value in message.ListFields():
        inner = (value if field.is_repeated else [value]) if field.message_type else ()
        count += sum(1 + fields_in(each) for each in inner) or 1
    return count


@cases(0.3)
@given(REQUESTS)
def test_a_request_is_measured_as_protobuf_parses_it(sent):
    data, parts = sent.SerializeToString(), [p for m in sent.chat.messages for p in m.parts]
    plain = len(data) - sum(len(part.image) + len(part.image_url.encode()) for part in parts)
    for limit, size in ("MAX_GRPC_FIELDS", fields_in(sent)), ("MAX_PLAIN_REQUEST_BYTES", plain):
        with patch.object(limits, limit, size):
            check_size(data, pb.GenerateRequest)
        with patch.object(limits, limit, size - 1), pytest.raises(InvalidRequest):
            check_size(data, pb.GenerateRequest)


@cases(0.5)
@given(REQUESTS.flatmap(lambda request: spliced(request.SerializeToString())))
def test_a_damaged_request_that_passes_is_no_larger_than_it_was_measured(data):
    with (
        refused_only_with(DecodeError, InvalidRequest),
        patch.object(limits, "MAX_GRPC_FIELDS", 12),
    ):
        check_size(data, pb.GenerateRequest)
        assert fields_in(pb.GenerateRequest.FromString(data)) <= 12
