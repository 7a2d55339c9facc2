import base64
import binascii
import io
import random
from dataclasses import replace
from urllib.parse import quote, quote_from_bytes

import pytest
from PIL import Image, ImageOps

from octavo_core.api import limits
from octavo_core.api.call import Chat
from octavo_core.errors import InvalidRequest
from octavo_core.frontend import grpc_chat
from octavo_core.frontend.image_sources import image_sources
from octavo_core.pb import inference_pb2 as pb
from tests.support.image_prompts import VISION_SPEC, data_url, say
from tests.support.texts import MODEL_SPEC

FILE = b"\x89PNG" + random.Random(0).randbytes(100_002)  # its base64 ends in two pads
DIGITS = base64.b64encode(FILE).decode()
URL = data_url(FILE)
WRAPPED = base64.encodebytes(FILE).decode()


def chat_of(*parts):
    return Chat([say("system", "Look."), {"role": "user", "content": ["Here:", *parts]}])


def at_url(url):
    return {"type": "image_url", "image_url": {"url": url}}


def refusal(*parts, spec=VISION_SPEC):
    with pytest.raises(InvalidRequest) as caught:
        image_sources(chat_of(*parts), spec)
    return str(caught.value)


DATA_URLS = {
    "line breaks": f"data:image/png;base64,{WRAPPED}",
    "Windows's line breaks": "data:image/png;base64," + WRAPPED.replace("\n", "\r\n"),
    "spaces around": f" data:image/png; base64, {DIGITS} \n",
    "no padding": URL.rstrip("="),
    "too much padding": URL + "==",
    "wrong type": f"data:application/octet-stream;base64,{DIGITS}",
    "no type": f"data:;base64,{DIGITS}",
    "parameters": f"DATA:image/jpg;charset=utf-8;name=a.png;BASE64,{DIGITS}",
    "base64 unsaid": f"data:image/png,{DIGITS}",
    "URL-safe": f"data:image/png;base64,{base64.urlsafe_b64encode(FILE).decode()}",
    "quoted base64": f"data:image/png;base64,{quote(WRAPPED, safe='')}",
    "quoted bytes": f"data:image/png,{quote_from_bytes(FILE)}",
}


@pytest.mark.parametrize("name", DATA_URLS)
def test_data_url_as_people_write_it_gives_the_file(name):
    [source] = image_sources(chat_of(at_url(DATA_URLS[name])), VISION_SPEC)
    assert (source.field, source.data, source.url) == ("messages[1].content[1]", FILE, "")


def test_quoted_bytes_keep_their_backslashes_and_a_stray_percent_sign_is_refused():
    [source] = image_sources(chat_of(at_url("data:,\\x41\\%5c%e9é\\")), VISION_SPEC)
    assert source.data == b"\\x41\\\\\xe9\xc3\xa9\\"
    for text in ("%", "%4", "%%41", "%zz"):
        with pytest.raises(InvalidRequest, match="% that is no escape"):
            image_sources(chat_of(at_url(f"data:,a{text}")), VISION_SPEC)


def test_every_form_of_part_is_listed_in_order_and_survives_grpc():
    remote = "https://example.invalid/a.png?key=secret"
    chat = chat_of(
        {"type": "image_url", "image_url": URL},
        {"image_url": {"url": URL, "detail": "low"}},
        {"type": "input_image", "image_url": URL},
        {"type": "text", "text": "and", "image_url": None},
        {"type": "image", "image": FILE},
        {"type": "image", "url": remote},
    )
    sources = image_sources(chat, VISION_SPEC)
    assert [each.field for each in sources] == [
        f"messages[1].content[{n}]" for n in (1, 2, 3, 5, 6)
    ]
    assert [each.data or each.url for each in sources] == [*[FILE] * 4, remote]
    assert "secret" not in repr(sources) and "PNG" not in repr(sources)
    sent = grpc_chat.encode_chat(chat)
    assert (sent.messages[0].content, len(sent.messages[0].parts)) == ("Look.", 0)
    assert image_sources(grpc_chat.decode_chat(sent), VISION_SPEC) == sources


@pytest.mark.parametrize(
    ("message", "error"),
    [
        (pb.Message(content="a", parts=[{"text": "b"}]), "parts: cannot be combined with content"),
        (pb.Message(parts=[{"text": "a"}, {}]), r"parts\[1\]: must hold text, image"),
    ],
)
def test_grpc_message_that_would_lose_something_is_refused(message, error):
    with pytest.raises(InvalidRequest, match=error):
        grpc_chat.decode_chat(pb.Chat(messages=[message]))


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "L", "CMYK"])
def test_pillow_image_keeps_its_pixels_and_its_rotation(mode):
    image = Image.frombytes("RGB", (5, 3), FILE[:45]).convert(mode)
    image.getexif()[0x0112] = 6
    [source] = image_sources(chat_of({"type": "image_pil", "image_pil": image}), VISION_SPEC)
    found = ImageOps.exif_transpose(Image.open(io.BytesIO(source.data)))
    upright = image.rotate(-90, expand=True)
    assert (found.size, found.convert("RGBA").tobytes()) == (
        (3, 5),
        upright.convert("RGBA").tobytes(),
    )


def test_local_file_is_never_read(tmp_path):
    (path := tmp_path / "private.png").write_bytes(FILE)
    for part in (*map(at_url, (str(path), path.as_uri())), {"type": "image", "path": str(path)}):
        error = refusal(part)
        assert "local files are never read" in error and "private" not in error
    assert "not PosixPath" in refusal({"type": "image", "image": path})


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        (DIGITS, "must be a data URL"),
        ("data:image/png;base64", "must be a data URL"),
        ("data:image/png;base64,", "no bytes"),
        (f"data:image/png;base64,b'{DIGITS}'", "not valid base64"),
        ("data:image/png;base64,AAAAA", "not valid base64"),
        ("data:image/png;base64,AAé\ud800", "not valid base64"),
        ("https://example.invalid/" + "a" * limits.MAX_URL_CHARS, "the limit is 16384"),
        (None, "not NoneType"),
    ],
    ids=range(8),
)
def test_bad_url_is_refused_by_name_and_not_quoted(url, reason):
    error = refusal(at_url(URL), at_url(url))
    assert error.startswith("messages[1].content[2]: ") and reason in error and len(error) < 200


def test_limits_are_checked_before_anything_is_decoded(monkeypatch):
    monkeypatch.setattr(limits, "MAX_IMAGE_BYTES", len(FILE))
    monkeypatch.setattr(limits, "MAX_PROMPT_IMAGE_BYTES", 2 * len(FILE))
    two = replace(VISION_SPEC, images=replace(VISION_SPEC.images, max_per_prompt=2))
    parts = at_url(DATA_URLS["line breaks"]), at_url(DATA_URLS["quoted base64"])
    assert len(image_sources(chat_of(*parts), two)) == 2

    monkeypatch.delattr(binascii, "a2b_base64")
    small, large = at_url(data_url(b"a")), at_url(data_url(FILE + b"a"))
    assert refusal(*parts, small, spec=two) == (
        "messages[1].content[3]: the prompt has 3 images; the limit is 2 (--limit-mm-per-prompt)"
    )
    assert f"[2]: is an image of {len(FILE) + 1} bytes" in refusal(small, large)
    assert f"[3]: brings the prompt's images to {2 * len(FILE) + 1}" in refusal(*parts, small)


def test_pillow_image_is_limited_in_bytes_only_if_it_is_sent(monkeypatch):
    monkeypatch.setattr(limits, "MAX_IMAGE_BYTES", 10)
    part = {"type": "image", "image": Image.new("RGB", (4, 4))}
    assert image_sources(chat_of(part), VISION_SPEC)
    assert "the limit is 10" in refusal(part, spec=None)
    monkeypatch.setattr(limits, "MAX_IMAGE_PIXELS", 15)
    assert "16 pixels" in refusal(part)


def test_text_model_says_why_it_takes_no_images():
    assert refusal(at_url(URL), spec=MODEL_SPEC).endswith("and model takes no images")
    spec = replace(MODEL_SPEC, no_images="it was started with --language-model-only")
    assert refusal(at_url(URL), spec=spec).endswith(f"takes no images: {spec.no_images}")
