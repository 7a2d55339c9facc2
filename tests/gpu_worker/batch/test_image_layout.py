from types import SimpleNamespace

import numpy as np
import pytest

from gpu_worker.batch.image_layout import check_spans, rope_shift, rope_shifts
from octavo_core.protocol.images import ImageSpan


def span(starts, lengths, grid=()):
    return ImageSpan(digest=b"", starts=starts, lengths=lengths, grid=grid)


def test_every_chunk_has_its_part_of_the_prompts_positions():
    spans = [span((1,), (6,), (2, 3)), span((7,), (4,), (2, 2))]
    times = [0, 1, 1, 1, 1, 1, 1, 4, 4, 4, 4, 6, 7]
    rows = [0, 1, 1, 1, 2, 2, 2, 4, 4, 5, 5, 6, 7]
    columns = [0, 1, 2, 3, 1, 2, 3, 4, 5, 4, 5, 6, 7]
    expected = np.array([times, rows, columns]).T - np.arange(13)[:, None]
    for end in range(1, 14):
        for first in range(end):
            np.testing.assert_array_equal(rope_shifts(spans, first, end), expected[first:end])
    assert [rope_shift(spans, position) for position in (0, 7, 11, 99)] == [0, -3, -5, -5]


@pytest.mark.parametrize(
    ("images", "mrope"),
    [
        ([span((), ())], False),
        ([span((1, 5), (2,))], False),
        ([span((-1,), (2,))], False),
        ([span((3,), (0,))], False),
        ([span((8,), (3,))], False),
        ([span((1, 2), (2, 2))], False),
        ([span((5,), (2,)), span((1,), (2,))], False),
        ([span((1,), (4,))], True),
        ([span((1,), (4,), (1, 5))], True),
        ([span((1,), (4,), (-2, -2))], True),
        ([span((1, 6), (4, 4), (2, 2))], True),
    ],
)
def test_spans_that_would_lead_a_kernel_astray_are_refused(images, mrope):
    with pytest.raises(ValueError, match="row 3"):
        check_spans(SimpleNamespace(row=3, prompt_len=10, images=images), mrope)
