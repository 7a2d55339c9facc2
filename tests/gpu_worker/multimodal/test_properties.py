"""The scans of JPEGs that are put together from drawn segments, and damaged image files."""

import io
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from gpu_worker.multimodal import decoding
from gpu_worker.multimodal.pixels import BrokenImage
from tests.support.damage import cases, refused_only_with, spliced
from tests.support.vision_checkpoints import picture, saved

CLEAN, END = picture(24, 16), b"\xff\xd9"
PROGRESSIVE = saved(CLEAN, "JPEG", progressive=True, restart_marker_rows=1)
SCAN = PROGRESSIVE[PROGRESSIVE.rindex(b"\xff\xda") : -2]
TABLES = saved(CLEAN, "JPEG", streamtype=1)  # a stream with no image, which one may follow
MARKERS = [b"\xff\xda", END, b"\xff", b"\xff\xfe", b"\xff\0", b"\xff\xd0", b"\0\2"]
NOISE = st.lists(st.sampled_from(MARKERS) | st.binary(max_size=3), max_size=5).map(b"".join)
# What libjpeg steps over between scans: metadata, padding and markers with no length.
OTHERS = st.sampled_from([b"\xff", b"\xff\xd3", b"\xff\1", b"\xff\xfe\0\0"]) | st.builds(
    lambda marker, content: marker + (len(content) + 2).to_bytes(2) + content,
    st.sampled_from([b"\xff\xfe", b"\xff\xe5"]),
    NOISE,
)


def decoded(data):
    with decoding.ImageDecoder().picture(data) as image:
        assert image.mode == "RGB"
        return np.array(image)


@cases(0.5)
@given(st.sampled_from([b"", TABLES]), st.lists(st.just(SCAN) | OTHERS, max_size=8), NOISE)
@example(TABLES, [SCAN], b"")
def test_the_scans_that_are_counted_are_those_before_the_end(before, segments, appended):
    data = before + PROGRESSIVE[:-2] + b"".join(segments) + END + appended
    scans = PROGRESSIVE.count(b"\xff\xda") + segments.count(SCAN)
    with patch.object(decoding, "MAX_JPEG_SCANS", scans):
        assert np.array_equal(decoded(data), Image.open(io.BytesIO(data)))
    with (
        patch.object(decoding, "MAX_JPEG_SCANS", scans - 1),
        pytest.raises(BrokenImage, match="scans"),
    ):
        decoded(data)


(_TURNED := Image.Exif())[0x0112] = 6
FILES = [PROGRESSIVE, *(saved(CLEAN, format, exif=_TURNED) for format in decoding.FORMATS)]
FILES += [saved(CLEAN.convert(mode), transparency=1) for mode in ("P", "L", "I;16")]


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")
@cases(1)
@given(st.one_of(spliced(file, MARKERS, within) for file in FILES for within in (64, None)))
def test_a_damaged_file_is_a_picture_or_is_refused(data):
    with refused_only_with(BrokenImage):
        assert decoded(data).size
