import io
import struct
import threading
import zlib

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from gpu_worker.multimodal import decoding
from gpu_worker.multimodal.decoding import ImageDecoder
from gpu_worker.multimodal.pixels import BrokenImage
from octavo_core.api.call import ImagePrompt
from octavo_core.frontend.image_sources import image_sources
from tests.support.vision_checkpoints import picture, saved

CLEAN = picture(48, 32)
PIXELS = np.asarray(CLEAN)
GREY = np.asarray(CLEAN.convert("L"))
HOLE = np.zeros((32, 48), bool)
HOLE[5:20, 9:30] = True


def decoded(data):
    with ImageDecoder().picture(data) as image:
        assert image.mode == "RGB"
        return np.array(image)


def coloured(grey):
    return np.repeat(grey[..., None], 3, axis=2)


def with_white_hole(pixels):
    return np.where(HOLE[..., None], 255, pixels)


def png(width, height, depth=8, colour=2, rows=b""):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def tagged(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize(
    ("format", "options"),
    [("PNG", {}), ("BMP", {}), ("WEBP", {"lossless": True}), ("GIF", {})],
)
def test_a_lossless_file_gives_its_pixels(format, options):
    assert np.array_equal(decoded(saved(CLEAN, format, **options)), PIXELS)


@pytest.mark.parametrize(
    ("mode", "options"), [("RGB", {"progressive": True}), ("CMYK", {}), ("L", {})]
)
def test_a_jpeg_in_any_colours_gives_the_picture(mode, options):
    data = saved(CLEAN.convert(mode), "JPEG", quality=100, subsampling=0, **options)
    clean = coloured(GREY) if mode == "L" else PIXELS
    assert np.abs(decoded(data).astype(int) - clean).max() <= 4


# As the sensor saw the picture, for each value of the tag.
STORED = {
    1: PIXELS,
    2: PIXELS[:, ::-1],
    3: PIXELS[::-1, ::-1],
    4: PIXELS[::-1],
    5: PIXELS.swapaxes(0, 1),
    6: np.rot90(PIXELS),
    7: PIXELS[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(PIXELS, -1),
    9: PIXELS,  # means nothing
}


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_a_photo_is_turned_as_its_tag_says(format, orientation):
    options = {"quality": 100, "subsampling": 0, "lossless": True, "exif": tagged(orientation)}
    data = saved(Image.fromarray(STORED[orientation]), format, **options)
    assert np.abs(decoded(data).astype(int) - PIXELS).max() <= (4 if format == "JPEG" else 0)


@pytest.mark.filterwarnings("ignore:.*(EXIF|Truncated)")
@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", tagged(6).tobytes()[:18]])
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_damaged_metadata_does_not_matter(format, exif):
    assert np.array_equal(decoded(saved(CLEAN, format, exif=exif)), decoded(saved(CLEAN, format)))


# Orientation 6, and a resolution written as text, which Pillow reads but cannot write.
ODD_EXIF = b"Exif\0\0II*\0" + struct.pack(
    "<IH HHII HHI4s I", 8, 2, 0x0112, 3, 1, 6, 0x011A, 2, 3, b"72", 0
)
LONG_NOTE = PngImagePlugin.PngInfo()
LONG_NOTE.add_text("Raw profile type xmp", "0" * 2_000_000, zip=True)
TURNED, FINE = Image.fromarray(STORED[6]), {"quality": 100, "subsampling": 0}
WITH_METADATA = {
    "a tag of the wrong type": saved(TURNED, "JPEG", exif=ODD_EXIF, **FINE),
    "damaged tags": saved(CLEAN, exif=b"Exif\0\0nonsense"),
    "a printer's profile": saved(
        CLEAN.convert("CMYK"), "JPEG", icc_profile=bytes(1_800_000), **FINE
    ),
    "long XMP": saved(CLEAN, pnginfo=LONG_NOTE),
}


@pytest.mark.parametrize("name", WITH_METADATA)
def test_odd_metadata_harms_neither_a_file_nor_a_pillow_image_of_it(name):
    data = WITH_METADATA[name]
    assert np.abs(decoded(data).astype(int) - PIXELS).max() <= 4
    [source] = image_sources(ImagePrompt("", [Image.open(io.BytesIO(data))]), None)
    assert np.array_equal(decoded(source.data), decoded(data))


def test_a_jpeg_may_not_repeat_its_scans_without_end():
    data = saved(CLEAN, "JPEG", progressive=True)
    scan, end = data[data.rindex(b"\xff\xda") : -2], data[-2:]
    comment = b"\xff\xfe\0\4" + end
    with pytest.raises(BrokenImage, match="more than the limit of 100 scans"):
        decoded(data[:-2] + comment + scan * 100 + end)
    # Those bytes may also be in its metadata, or in the video that a phone appends.
    noisy = saved(CLEAN, "JPEG", progressive=True, comment=b"\xff\xda" * 200) + scan * 200
    assert np.array_equal(decoded(noisy), decoded(data))


@pytest.mark.parametrize("format", ["MPO", "GIF", "PNG", "WEBP"])
def test_of_several_frames_the_first_is_taken(format):
    options = {"lossless": True} | ({"exif": tagged(6)} if format == "MPO" else {})
    data = saved(CLEAN, format, save_all=True, append_images=[picture(48, 32, 1)], **options)
    alone = saved(CLEAN, "JPEG" if format == "MPO" else format, **options)
    assert len(data) > len(alone)
    assert np.array_equal(decoded(data), decoded(alone))


@pytest.mark.parametrize(("mode", "format"), [("RGB", "PNG"), ("RGB", "WEBP"), ("L", "PNG")])
def test_what_is_transparent_is_white(mode, format):
    image = CLEAN.convert(mode)
    image.putalpha(Image.fromarray(np.where(HOLE, 0, 255).astype(np.uint8)))
    clean = with_white_hole(coloured(GREY) if mode == "L" else PIXELS)
    assert np.array_equal(decoded(saved(image, format, lossless=True)), clean)


def test_what_is_half_transparent_is_paler():
    assert decoded(saved(Image.new("RGBA", (1, 1), (0, 255, 55, 51)))).tolist() == [
        [[204, 255, 215]]
    ]


@pytest.mark.parametrize("format", ["PNG", "GIF"])
def test_a_palettes_transparent_colour_is_white(format):
    colours, indices = np.unique(PIXELS.reshape(-1, 3), axis=0, return_inverse=True)
    indices = np.where(HOLE, len(colours), indices.reshape(HOLE.shape))
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette([*colours.flatten().tolist(), 1, 2, 3])
    data = saved(image, format, transparency=len(colours))
    assert np.array_equal(decoded(data), with_white_hole(PIXELS))


def test_sixteen_bits_give_the_same_as_eight():
    grey = GREY.astype(np.uint16) * 257
    assert np.array_equal(decoded(saved(Image.fromarray(grey))), coloured(GREY))
    keyed = saved(Image.fromarray(np.where(HOLE, 1, grey).astype(np.uint16)), transparency=1)
    assert np.array_equal(decoded(keyed), with_white_hole(coloured(GREY)))
    rows = b"".join(b"\0" + (row.astype(int) * 257).astype(">u2").tobytes() for row in PIXELS)
    assert np.array_equal(decoded(png(48, 32, depth=16, rows=rows)), PIXELS)


def test_one_bit_gives_black_and_white():
    assert np.array_equal(decoded(saved(Image.fromarray(HOLE))), coloured(HOLE * 255))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "is empty"),
        (b"hello", "is not a JPEG, PNG, WebP, GIF or BMP file"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "is a HEIC file; convert it to JPEG"),
        (b"\0\0\0\x1cftypavif\0\0\0\0", "is an AVIF file"),
        (b'<?xml version="1.0"?>\n<svg width="1"/>', "is an SVG file"),
        (b"%PDF-1.7", "is a PDF file"),
        (saved(CLEAN, "TIFF"), "is a TIFF file"),
        (saved(CLEAN, "EPS"), "is not a JPEG"),  # Pillow would run Ghostscript
        # These have no pixels, so they are refused by their headers.
        (png(11_000, 11_000), "is 11000 by 11000, so it has more than the limit of 120,000,000"),
        (png(60_000, 60_000), "more than the limit of 120,000,000 pixels"),
        (png(1, 70_000), "the limit for a side is 65,535"),
        (png(0, 0), "is damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_kind_of_file_is_named(data, reason):
    with pytest.raises(BrokenImage, match=reason):
        decoded(data)


@pytest.mark.parametrize("format", decoding.FORMATS)
def test_a_file_that_is_cut_anywhere_says_so(format):
    data = saved(CLEAN, format)
    for length in range(16, len(data) - 30, 7):
        with pytest.raises(BrokenImage, match="is damaged or cut short"):
            decoded(data[:length])


def test_a_large_picture_waits_until_there_is_room_for_it(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_IMAGE_PIXELS", 48 * 32 * 2)
    decoder, data, entered = ImageDecoder(), saved(CLEAN), threading.Event()

    def third():
        with decoder.picture(data):
            entered.set()

    with pytest.raises(BrokenImage), decoder.picture(data[:-40]):  # it must give its room back
        pass
    with decoder.picture(data), decoder.picture(data):
        threading.Thread(target=third, daemon=True).start()
        assert not entered.wait(0.1)
    assert entered.wait(10)
