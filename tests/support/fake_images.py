"""Fake images, for the fake engine: any bytes are one. It imports neither torch nor Pillow.

`fake_spec(**image_limits())` takes them. A file from `fake_image` says how it expands and may be
told to go wrong; any other, such as a real PNG, is one piece. An image's embeddings are hashes of
its digest, so a request's tokens depend on its images' bytes.
"""

import os
import re
import signal
import threading
from collections import Counter

from octavo_core.protocol.images import EncoderSpec, Expansion, ImageReply, ImageSpec
from tests.support.bundles import edited_bundle

# Control tokens of SmolLM2's tokenizer.
PLACEHOLDER, TOKEN_ID, SEPARATOR = "<empty_output>", 16, "<file_sep>"
LENGTH = 96
# What a file may hold. The last breaks in the vision tower, and the others as it is prepared.
BROKEN, HANGS, KILLS, UNENCODABLE = b"<<broken>>", b"<<hangs>>", b"<<kills>>", b"<<unencodable>>"
BROKEN_ERROR, ENCODER_ERROR = "is not an image that the fake can read", "the fake cannot encode it"
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '" + PLACEHOLDER + "' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def image_limits(*, step_tokens=512, cache_tokens=4096, max_per_prompt=100, bidirectional=False):
    """Arguments for `fake_spec`."""
    images = ImageSpec(
        placeholder=PLACEHOLDER,
        token_id=TOKEN_ID,
        max_per_prompt=max_per_prompt,
        bidirectional=bidirectional,
    )
    encoder = EncoderSpec(step_tokens=step_tokens, cache_tokens=cache_tokens)
    return {"images": images, "encoder": encoder}


def with_image_template(bundle):
    """SmolLM2's tokenizer bundle, with a chat template that writes a placeholder for an image."""
    return edited_bundle(bundle, _TEMPLATE)


def fake_image(content=b"", lengths=(LENGTH,)):
    return b"\x89PNG\r\n\x1a\n<<pieces:%b>>%b" % (",".join(map(str, lengths)).encode(), content)


def fake_expansion(data):
    found = re.search(rb"<<pieces:([\d,]+)>>", data[:1024])
    lengths = tuple(map(int, found[1].split(b","))) if found else (LENGTH,)
    text = SEPARATOR.join(["", *(PLACEHOLDER * length for length in lengths), ""])
    return Expansion(text=text, lengths=lengths)


def embedded(tokens, images):
    """What the fake reads: the tokens, with each image's embeddings in their places."""
    tokens = list(map(int, tokens))
    for image in images:
        name = int.from_bytes(image.digest)
        for index, (start, length) in enumerate(zip(image.starts, image.lengths, strict=True)):
            assert tokens[start : start + length] == [TOKEN_ID] * length, "a span is misplaced"
            tokens[start : start + length] = [hash((name, index, at)) for at in range(length)]
    return tokens


class FakeImageStore:
    """One that `HANGS` waits for `released`."""

    def __init__(self):
        self.prepared = Counter()  # by digest
        self.released = threading.Event()

    def prepare(self, file):
        self.prepared[file.digest] += 1
        if KILLS in file.data:
            os.kill(os.getpid(), signal.SIGKILL)
        if HANGS in file.data:
            self.released.wait()
        if BROKEN in file.data:
            return ImageReply(error=BROKEN_ERROR)
        return ImageReply(expansion=fake_expansion(file.data))


class FakeEncoderCache:
    """Fails on a plan that breaks the contract of `EncoderChanges`, or cuts a two-way piece."""

    def __init__(self, spec):
        self.files = {}  # by digest
        self.pieces = {}  # by digest and index: the length
        self.encoded = Counter()  # how often each has been
        self._limits, self._images = spec.encoder, spec.model.images

    def apply(self, plan):
        if plan.number == 0:
            self.files, self.pieces = {}, {}
        assert len(plan.encoder_changes) <= bool(self._limits)
        for changes in plan.encoder_changes:
            assert changes.attention_rank == 0
            for digest in changes.released:
                assert self.files.pop(digest, None), "an image that is not there was released"
                self.pieces = {key: each for key, each in self.pieces.items() if key[0] != digest}
            for file in changes.added:
                assert file.data and file.digest not in self.files, "an image was added twice"
                self.files[file.digest] = file.data
            spent = [self._encode(piece.digest, piece.index) for piece in changes.encoded]
            assert len(spent) == 1 or sum(spent) <= self._limits.step_tokens, "over the budget"
            assert sum(self.pieces.values()) <= self._limits.cache_tokens, "the cache overflows"

    def read(self, images, start, end):
        """An entry computes these positions. Returns its error, if it has one."""
        error = ""
        for image in images:
            for index, (first, length) in enumerate(zip(image.starts, image.lengths, strict=True)):
                if first < end and start < first + length:
                    held = self.pieces.get((image.digest, index))
                    assert held == length, "a piece was read that is not in the encoder cache"
                    is_whole = start <= first and first + length <= end
                    assert is_whole or not self._images.bidirectional, "a two-way piece was cut"
                    error = ENCODER_ERROR if UNENCODABLE in self.files[image.digest] else error
        return error

    def _encode(self, digest, index):
        assert digest in self.files, "a piece was encoded whose image has not been added"
        assert (digest, index) not in self.pieces, "a piece was encoded twice"
        self.pieces[digest, index] = length = fake_expansion(self.files[digest]).lengths[index]
        self.encoded[digest, index] += 1
        return length
