"""Protobuf's own encoder makes the requests, and its parser says which are valid."""

import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from octavo_core.api import limits
from octavo_core.errors import InvalidRequest
from octavo_core.frontend.grpc_size import check_size
from octavo_core.pb import inference_pb2 as pb

PARTS = [{"image": bytes(300)}, {"image_url": "a" * 200}, {"text": "b" * 400}, {}]
REQUEST = pb.GenerateRequest(
    chat={"messages": [{"parts": PARTS}]},
    sampling={"stop_token_ids": range(200), "logit_bias": {1: 0.5}},
    priority=-1,
).SerializeToString()


@pytest.mark.parametrize(
    ("limit", "size"), [("MAX_GRPC_FIELDS", 15), ("MAX_PLAIN_REQUEST_BYTES", len(REQUEST) - 500)]
)
def test_fields_at_every_depth_are_counted_and_all_bytes_but_those_of_images(
    monkeypatch, limit, size
):
    monkeypatch.setattr(limits, limit, size)
    check_size(REQUEST, pb.GenerateRequest)
    monkeypatch.setattr(limits, limit, size - 1)
    with pytest.raises(InvalidRequest, match=f"holds more than {size - 1} "):
        check_size(REQUEST, pb.GenerateRequest)


@given(st.integers(0, len(REQUEST)), st.binary(max_size=12))
def test_a_damaged_request_raises_only_what_the_parser_would(at, noise):
    try:
        check_size(REQUEST[:at] + noise, pb.GenerateRequest)
    except DecodeError:
        if not any(byte & 7 == 3 for byte in noise):  # proto2's groups, which it alone refuses
            with pytest.raises(DecodeError):
                pb.GenerateRequest.FromString(REQUEST[:at] + noise)
