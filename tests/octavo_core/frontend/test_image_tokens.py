"""From images' placeholders to their spans. test_llm_images.py compares with transformers."""

import tracemalloc
from dataclasses import replace

import pytest

from octavo_core.api import limits
from octavo_core.api.call import Chat, ImagePrompt
from octavo_core.api.sampling_params import SamplingParams
from octavo_core.errors import ContextTooLong, InvalidRequest
from octavo_core.protocol.hashing import hash_blocks
from scheduler_svc.core.request_state import RequestState
from tests.support.fake_images import PLACEHOLDER, SEPARATOR, TOKEN_ID, fake_expansion, fake_image
from tests.support.image_prompts import VISION_SPEC, prepared, request_of, say, vision_tokenizer

CAT, DOG = fake_image(b"cat", (9, 5)), fake_image(b"dog", (9, 5))
WIDE = fake_image(b"wide", (3, 3, 3))


def raw(*parts):
    text = "".join(part if isinstance(part, str) else PLACEHOLDER for part in parts)
    return ImagePrompt(text, [part for part in parts if isinstance(part, bytes)])


def whole_ids(*parts):
    text = "".join(each if isinstance(each, str) else fake_expansion(each).text for each in parts)
    return vision_tokenizer().encode(text)


def covered(request):
    pieces = (zip(span.starts, span.lengths, strict=True) for span in request.images)
    return [at for each in pieces for start, count in each for at in range(start, start + count)]


def assert_spans_are_the_image_tokens(request):
    assert covered(request) == [at for at, id_ in enumerate(request.prompt) if id_ == TOKEN_ID]
    assert {f.digest for f in request.image_files} == {span.digest for span in request.images}


def test_spans_are_where_the_whole_text_has_its_images_and_a_file_is_sent_once():
    parts = "Compare ", CAT, WIDE, " with ", CAT, "."
    first, second = prepared(raw(*parts), params=SamplingParams(n=2, max_tokens=1)).requests
    assert first.prompt.tolist() == whole_ids(*parts)
    assert_spans_are_the_image_tokens(first)
    assert [span.lengths for span in first.images] == [(9, 5), (3, 3, 3), (9, 5)]
    assert [file.data for file in first.image_files] == [CAT, WIDE]
    assert (second.images, second.image_files) == (first.images, first.image_files)


@pytest.mark.parametrize("text", ["None.", PLACEHOLDER * 2])
def test_raw_prompt_needs_one_placeholder_for_each_image(text):
    with pytest.raises(InvalidRequest, match=f"^prompt: must hold {PLACEHOLDER} once for each"):
        prepared(ImagePrompt(text, [CAT]))


def test_image_is_not_counted_among_the_characters_of_a_prompt():
    large = fake_image(bytes(limits.MAX_PROMPT_CHARS), (limits.MAX_PROMPT_CHARS // 10,))
    spec = replace(VISION_SPEC, max_model_len=1_000_000)
    request = request_of(Chat([say("user", large)]), spec=replace(spec, block_size=4096))
    assert request.image_files[0].data == large


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_takes_an_image_whole_or_not_at_all(side):
    parts = "One two", CAT, WIDE, " three", DOG, " four five"
    whole, separator = whole_ids(*parts), vision_tokenizer().token_id(SEPARATOR)
    counts = set()
    for keep in range(1, len(whole) + 1):
        request = request_of(raw(*parts), truncate_prompt_tokens=keep, truncation_side=side)
        ids = request.prompt.tolist()
        assert ids == (whole[-len(ids) :] if side == "left" else whole[: len(ids)])
        assert keep - len(whole_ids(CAT)) < len(ids) <= keep
        assert_spans_are_the_image_tokens(request)
        assert ids.count(separator) == sum(len(span.starts) + 1 for span in request.images)
        assert request.prompt_hashes == hash_blocks(request.cache_root, ids, 4, request.images)
        counts.add(len(request.images))
    assert counts == {0, 1, 2, 3}


def test_truncation_that_leaves_nothing_is_refused():
    with pytest.raises(InvalidRequest, match=r"^truncate_prompt_tokens: leaves nothing"):
        prepared(raw(CAT), truncate_prompt_tokens=5)


@pytest.mark.parametrize(("length", "field"), [(1024, "prompt"), (1000, "max_tokens")])
def test_prompt_that_is_too_long_says_how_much_is_images(length, field):
    chat = Chat([say("user", fake_image(lengths=(length - 14,)), CAT)])
    with pytest.raises(ContextTooLong, match=f"^{field}: .*; {length} of the prompt's tokens are"):
        prepared(chat, params=SamplingParams(max_tokens=100))


@pytest.mark.parametrize("keep", [None, 10])
def test_prompt_that_is_far_too_long_is_refused_before_it_takes_room(keep):
    file = fake_image(lengths=(30_000,))
    expansion, chat = fake_expansion(file), Chat([say("user", *[file] * 100)])
    prepared(Chat([say("user", CAT)]))
    tracemalloc.start()
    try:
        with pytest.raises(ContextTooLong, match="3000000 of the prompt's tokens are images"):
            prepared(chat, expand=lambda _: expansion, truncate_prompt_tokens=keep)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def asked(file, question="What is this?", **options):
    return request_of(Chat([say("user", "Here is a picture of mine.", file, question)]), **options)


def test_two_images_of_one_size_share_no_block_past_their_start():
    cat, dog = asked(CAT), asked(DOG)
    assert cat.prompt.tolist() == dog.prompt.tolist()
    before = cat.images[0].start // VISION_SPEC.block_size
    assert before and set(cat.prompt_hashes) & set(dog.prompt_hashes) == {
        *cat.prompt_hashes[:before]
    }


def test_second_question_shares_the_blocks_of_its_image():
    first, second = asked(CAT), asked(CAT, "Describe it.")
    blocks = first.images[0].end // VISION_SPEC.block_size
    assert first.prompt_hashes[:blocks] == second.prompt_hashes[:blocks]


@pytest.mark.parametrize("owner", [{"tenant": "a"}, {"cache_salt": "a"}])
def test_another_key_or_salt_shares_no_block_and_no_image(owner):
    plain, owned = asked(CAT), asked(CAT, **owner)
    assert not set(plain.prompt_hashes) & set(owned.prompt_hashes)
    assert plain.images[0].digest != owned.images[0].digest


@pytest.mark.parametrize("words", range(8))
def test_schedulers_hashes_of_later_blocks_are_the_edges(words):
    """Also where the image starts in the prompt's last block, which the output fills."""
    spec, tiny = replace(VISION_SPEC, block_size=8), fake_image(lengths=(1,))
    parts, reply = (CAT, " so" * words, tiny), " and so on" * 6
    state = RequestState(request_of(raw(*parts), spec=spec))
    state.extend(whole_ids(reply))
    assert state.hashes(8) == request_of(raw(*parts, reply), spec=spec).prompt_hashes
