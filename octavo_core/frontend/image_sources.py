"""Where the images of a prompt come from: its own bytes, or a URL that is yet to be fetched."""

import binascii
import dataclasses
import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from octavo_core.api import checks, limits
from octavo_core.api.call import Chat, ImagePrompt, Prompt
from octavo_core.chat.image_parts import images_in
from octavo_core.errors import InvalidRequest
from octavo_core.protocol.images import ImageSpec
from octavo_core.protocol.replica import ModelSpec

_SCHEME = re.compile(
    r"\s{0,1024}(?:(?P<remote>https?://)|data:(?P<header>[^,]{0,1024}),)", re.IGNORECASE
)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_NOT_DIGITS = b" \t\r\n\f="
# Some 64 KiB that end between two escapes. Between two, other threads can run.
_SLICE = re.compile(r".{1,65536}[^%]*", re.DOTALL)
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


@dataclass(frozen=True, slots=True)
class ImageSource:
    """It has a `url` if it is remote, and otherwise its `data`."""

    field: str  # as errors name it: "messages[2].content[1]"
    data: bytes = dataclasses.field(default=b"", repr=False)
    url: str = dataclasses.field(default="", repr=False)  # http or https. It may hold a secret


class _Pending(NamedTuple):
    source: ImageSource
    is_base64: bool = False  # then its data is digits alone, with no padding
    was_pillow: bool = False

    @property
    def size(self) -> int:
        return len(self.source.data) * 3 // 4 if self.is_base64 else len(self.source.data)


def image_sources(prompt: Prompt, model_spec: ModelSpec | None) -> list[ImageSource]:
    """In the order of the prompt. It blocks, and raises `InvalidRequest`.

    Their number and their sizes are checked before any is decoded. A client has no `model_spec`.
    """
    given = list(_given(prompt))
    if not given:
        return []
    if model_spec is not None:
        most = need_image_spec(model_spec, given[0][0]).max_per_prompt
        if len(given) > most:
            reason = f"the prompt has {len(given)} images; the limit is {most}"
            raise InvalidRequest(given[most][0], f"{reason} (--limit-mm-per-prompt)")
    pending = [_pending(name, value) for name, value in given]
    # With a model at hand, a Pillow image is sent nowhere, and only its pixels are limited.
    sent = (each for each in pending if not (each.was_pillow and model_spec))
    check_sizes((each.source.field, each.size) for each in sent)
    return list(map(_decoded, pending))


def has_images(prompt: Prompt) -> bool:
    return any(_given(prompt))


def need_image_spec(model_spec: ModelSpec, name: str) -> ImageSpec:
    if model_spec.images is None:
        why = f": {model_spec.no_images}" if model_spec.no_images else ""
        raise InvalidRequest(name, f"is an image, and {model_spec.name} takes no images{why}")
    return model_spec.images


def check_sizes(sizes: Iterable[tuple[str, int]]) -> None:
    """Of the files of one prompt, each with its field."""
    total = 0
    for name, size in sizes:
        if size > limits.MAX_IMAGE_BYTES:
            reason = f"is an image of {size} bytes; the limit is {limits.MAX_IMAGE_BYTES}"
            raise InvalidRequest(name, reason)
        if (total := total + size) > limits.MAX_PROMPT_IMAGE_BYTES:
            reason = f"brings the prompt's images to {total} bytes"
            raise InvalidRequest(name, f"{reason}; the limit is {limits.MAX_PROMPT_IMAGE_BYTES}")


def _given(prompt: Prompt) -> Iterator[tuple[str, object]]:
    if isinstance(prompt, Chat):
        yield from images_in(checks.sequence("messages", prompt.messages, limits.MAX_MESSAGES))
    elif isinstance(prompt, ImagePrompt):
        for index, image in enumerate(prompt.images):
            yield f"multi_modal_data.image[{index}]", image


def _pending(name: str, value: object) -> _Pending:
    if isinstance(value, bytes | bytearray | memoryview):
        return _Pending(ImageSource(name, bytes(value)))
    if hasattr(value, "getbands"):
        return _Pending(ImageSource(name, _as_png(name, value)), was_pillow=True)
    if not isinstance(value, str):
        raise checks.wrong_type(name, "an image's URL, its file's bytes or a Pillow image", value)
    if (scheme := _SCHEME.match(value)) is None:
        wanted = "a data URL (data:image/png;base64,...) or an http or https URL"
        raise InvalidRequest(name, f"must be {wanted}; local files are never read")
    if scheme["remote"]:
        return _Pending(
            ImageSource(name, url=checks.text(name, value.strip(), limits.MAX_URL_CHARS))
        )
    # The media type is not read, since it is often wrong and the file says what it is.
    is_quoted = value.find("%", scheme.end()) >= 0
    if is_quoted:
        data = b"".join(_unquoted(name, each[0]) for each in _SLICE.finditer(value, scheme.end()))
    else:
        data = value[scheme.end() :].encode(errors="replace")
    if is_quoted and "base64" not in scheme["header"].lower():
        return _Pending(ImageSource(name, data))
    return _Pending(ImageSource(name, data.translate(_URL_SAFE, _NOT_DIGITS)), is_base64=True)


def _unquoted(name: str, text: str) -> bytes:
    """By Python's own escapes, since `urllib` takes a loop in Python for each of a URL's."""
    escaped = text.encode(errors="replace").replace(b"\\", b"\\\\").replace(b"%", b"\\x")
    try:
        return escaped.decode("unicode_escape").encode("latin-1")
    except UnicodeError:
        reason = "is an image whose data has a % that is no escape; send the file in base64"
        raise InvalidRequest(name, reason) from None


def _decoded(pending: _Pending) -> ImageSource:
    source = pending.source
    if not source.url and not source.data:
        raise InvalidRequest(source.field, "is an image of no bytes")
    if not pending.is_base64:
        return source
    padded = source.data + b"=" * (-len(source.data) % 4)
    try:
        return ImageSource(source.field, binascii.a2b_base64(padded, strict_mode=True))
    except binascii.Error:
        raise InvalidRequest(source.field, "is an image whose data is not valid base64") from None


def _as_png(name: str, image: Any) -> bytes:
    """A Pillow image, which only a caller in Python has, as a file with the same pixels."""
    if (pixels := image.width * image.height) > limits.MAX_IMAGE_PIXELS:
        reason = f"is an image of {pixels} pixels; the limit is {limits.MAX_IMAGE_PIXELS}"
        raise InvalidRequest(name, reason)
    file = io.BytesIO()
    try:
        image.load()  # which turns a TIFF, and takes its tag away
        storable = image if image.mode in _PNG_MODES else image.convert("RGB")
        storable.save(file, "PNG", compress_level=1, exif=_exif(image), icc_profile=None)
    except (OSError, ValueError) as error:
        raise InvalidRequest(name, f"is a Pillow image that cannot be read: {error}") from None
    return file.getvalue()


def _exif(image: Any) -> object:
    try:
        return image.getexif().tobytes()
    except Exception:  # cameras write tags that Pillow cannot
        return image.info.get("exif")
