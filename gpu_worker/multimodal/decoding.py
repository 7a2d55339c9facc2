"""From the bytes of an image file to the RGB picture that a viewer would show."""

import io
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock, Semaphore

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from gpu_worker.multimodal.pixels import BrokenImage
from octavo_core.api.limits import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, MAX_IMAGE_SIDE

# Pillow knows dozens more, some by running other programs. JPEG includes a phone's MPO.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
_TAKEN = "JPEG, PNG, WebP, GIF or BMP"
_SIGNATURES = {
    "JPEG": rb"\xff\xd8",
    "PNG": rb"\x89PNG",
    "WebP": rb"RIFF....WEBP",
    "GIF": rb"GIF8",
    "BMP": rb"BM....\0\0\0\0",
}
_OTHER_SIGNATURES = {
    "an AVIF": rb"....ftypavi[fs]",
    "a HEIC": rb"....ftyp(hei|hev|mif1|msf1)",
    "an SVG": rb"(\xef\xbb\xbf)?\s*(<.{0,1000})?<svg",
    "a TIFF": rb"II\*\0|MM\0\*",
    "a PDF": rb"%PDF",
}
_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")  # one with a length, or the image's end
MAX_JPEG_SCANS = 100  # a progressive file has about ten
_MAX_AT_ONCE = 8

# Pillow refuses a PNG with 1 MiB of compressed XMP or colour profile, which editors do write.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, MAX_IMAGE_BYTES)


class ImageDecoder:
    """Any thread may call it. The pictures in use have `MAX_IMAGE_PIXELS` at most between them."""

    def __init__(self) -> None:
        self._shares = Semaphore(_MAX_AT_ONCE)
        self._turn = Lock()  # so that no two wait with a part of their shares each
        # glibc keeps freed blocks of Pillow's usual 16 MiB: a large picture's worth in each thread.
        Image.core.set_block_size(64 << 20)  # type: ignore[attr-defined]

    @contextmanager
    def picture(self, data: bytes) -> Iterator[Image.Image]:
        """Raises `BrokenImage`. Of an animation it gives the first frame."""
        with _open(data) as image:
            shares = math.ceil(_MAX_AT_ONCE * image.width * image.height / MAX_IMAGE_PIXELS)
            with self._turn:
                for _ in range(shares):
                    self._shares.acquire()
            try:
                with _explaining_damage():
                    image.load()
                    _turn_upright(image)
                    picture = _on_white(_in_8_bits(image))
                yield picture
            finally:
                self._shares.release(shares)


def _open(data: bytes) -> Image.Image:
    """Decodes no pixels."""
    too_many = f"has more than the limit of {MAX_IMAGE_PIXELS:,} pixels"
    with _explaining_damage():
        try:
            image = Image.open(io.BytesIO(data), formats=FORMATS)
        except UnidentifiedImageError:
            raise BrokenImage(_why_unread(data)) from None
        except Image.DecompressionBombError:
            raise BrokenImage(f"{too_many}; scale it down") from None
    width, height = image.size
    if width * height > MAX_IMAGE_PIXELS:
        raise BrokenImage(f"is {width} by {height}, so it {too_many}; scale it down")
    if max(image.size) > MAX_IMAGE_SIDE:
        raise BrokenImage(
            f"is {width} by {height} pixels, and the limit for a side is {MAX_IMAGE_SIDE:,}"
        )
    if image.format in ("JPEG", "MPO") and _scans(data) > MAX_JPEG_SCANS:
        raise BrokenImage(f"is a JPEG with more than the limit of {MAX_JPEG_SCANS} scans")
    return image


def _scans(jpeg: bytes) -> int:
    """Each may take a few bytes and is a pass over all the pixels, and Pillow has no limit."""
    count = at = 0
    while marker := _JPEG_MARKER.search(jpeg, at):
        at = marker.end()
        if marker[0] != b"\xff\xd9":
            count += marker[0] == b"\xff\xda"
            at += int.from_bytes(jpeg[at : at + 2])
        elif count:  # else it ends a stream of tables, and the decoder reads on
            break
    return count


def _why_unread(data: bytes) -> str:
    if not data:
        return "is empty"
    for name, signature in (_SIGNATURES | _OTHER_SIGNATURES).items():
        if not re.match(signature, data[:2048], re.DOTALL):
            continue
        if name in _SIGNATURES:
            return f"is damaged or cut short (its {name} header cannot be read)"
        return f"is {name} file; convert it to {_TAKEN}"
    return f"is not a {_TAKEN} file"


@contextmanager
def _explaining_damage() -> Iterator[None]:
    try:
        yield
    except (BrokenImage, MemoryError):
        raise
    except Exception as error:  # each of Pillow's readers has errors of its own
        raise BrokenImage(f"is damaged or cut short ({str(error)[:200]})") from error


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow keeps the high byte of 16-bit colour, but would clip 16-bit grey to white."""
    if not image.mode.startswith("I;16"):
        return image
    values = np.asarray(image)
    grey = (values >> 8).astype(np.uint8)
    if (transparent := image.info.get("transparency")) is not None:
        grey[values == transparent] = 255
    return Image.fromarray(grey)


def _on_white(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    above = image if image.mode == "RGBA" else image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(above, mask=above)
    return white


def _turn_upright(image: Image.Image) -> None:
    """In place, it is turned before its tags are rewritten, which fails on many a camera's."""
    try:
        ImageOps.exif_transpose(image, in_place=True)
    except MemoryError:
        raise
    except Exception:  # viewers too show a picture whose metadata is damaged
        return
