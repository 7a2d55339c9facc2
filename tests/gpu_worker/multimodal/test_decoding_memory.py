import subprocess
import sys

import pytest
from PIL import Image

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs glibc")]

SIDE = 8192
# In a process of its own, since what malloc keeps depends on all that it has done.
PROGRAM = """
import pathlib, sys, psutil
from gpu_worker.multimodal.decoding import ImageDecoder
from gpu_worker.platform.heap import keep_freed_buffers

keep_freed_buffers()
before = psutil.Process().memory_info().rss
with ImageDecoder().picture(pathlib.Path(sys.argv[1]).read_bytes()) as picture:
    pixels = picture.resize((1000, 1000))  # which outlives it, as a processor's result does
del picture
print(psutil.Process().memory_info().rss - before)
"""


def test_a_large_pictures_memory_goes_back_to_the_system(tmp_path):
    Image.new("RGB", (SIDE, SIDE)).save(path := tmp_path / "large.png", compress_level=1)
    kept = int(subprocess.check_output([sys.executable, "-c", PROGRAM, path]))
    assert kept < 4 * SIDE**2 / 2
