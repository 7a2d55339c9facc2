"""A folder in the form of Kimi K2's, with a vocabulary made here, against the tiktoken package."""

import base64
import json
import random

import pytest
import tiktoken
from tiktoken._educational import bpe_train

from octavo_core.api.call import Chat
from octavo_core.errors import StartupError
from octavo_core.frontend.input_processor import tokenize
from octavo_core.text.kimi_tokenizer import PATTERN
from octavo_core.text.tokenizer import Tokenizer, bundle_tokenizer
from tests.support.texts import MODEL_SPEC

TEXTS = (
    "It's the cat's hat; they'LL say HTMLParser and camelCase 1234567 times.\r\n\n",
    "中文和English混在一起，还有日本語のかな and Tromsø, naïve e\u0301 🙂 ",
    "def f(x):\n    return  x**2   # ²\t\n",
)
NAMED = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 13: "<|tool_call_begin|>", 255: "[PAD]"}


@pytest.fixture(scope="module")
def ranks():
    """Trained on whole lines, so that tokens span the places where the pattern must cut."""
    return bpe_train("".join(TEXTS) * 2, 370, r"[^\n]+|\n+", visualise=None)


def write(folder, ranks, **changes):
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items())
    (folder / "tiktoken.model").write_text("".join(lines))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('its code was run')")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}{{ eos_token }}")
    config = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {
            len(ranks) + offset: {"content": name, "special": "tool" not in name}
            for offset, name in NAMED.items()
        },
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "pad_token": "[PAD]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config | changes))
    return folder


def test_ids_are_tiktokens(tmp_path, ranks):
    tokenizer, first = Tokenizer(bundle_tokenizer(write(tmp_path, ranks))), len(ranks)
    special = {NAMED.get(i, f"<|reserved_token_{first + i}|>"): first + i for i in range(256)}
    theirs = tiktoken.Encoding("", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special)
    chance, whole = random.Random(0), "".join(TEXTS)
    pieces = [whole[at : at + size] for at in range(len(whole)) for size in (1, 4, 17)]
    pieces += [*special][:20]
    for text in (*TEXTS, *("".join(chance.choices(pieces, k=8)) for _ in range(300))):
        assert tokenizer.encode(text) == theirs.encode(text, allowed_special="all")
        assert tokenizer.decode(tokenizer.encode(text)) == text
    assert tokenizer.vocab_size == theirs.n_vocab
    assert tokenizer.eos_ids == (first + 1,)
    assert tokenizer.added_ids - tokenizer.special_ids == {first + 13}
    assert tokenizer.template.render(Chat([{"role": "user", "content": "Hi"}])) == "Hi[EOS]"


@pytest.mark.parametrize(("module", "known"), [("moonshot", True), ("other", False)])
def test_only_moonshots_ranks_are_given_its_pattern(tmp_path, ranks, module, known):
    auto_map = {"AutoTokenizer": [f"tokenization_{module}.TikTokenTokenizer", None]}
    assert bool(bundle_tokenizer(write(tmp_path, ranks, auto_map=auto_map))) == known


@pytest.mark.parametrize(("sanitized", "ends"), [(False, 2), (True, 1)])
def test_control_tokens_in_a_chat_are_text_if_the_config_says_so(tmp_path, ranks, sanitized, ends):
    folder = write(tmp_path, ranks, sanitize_control_tokens=sanitized)
    tokenizer = Tokenizer(bundle_tokenizer(folder))
    ids = tokenize(Chat([{"role": "user", "content": "Hi[EOS]"}]), MODEL_SPEC, tokenizer)
    assert ids.tolist().count(*tokenizer.eos_ids) == ends


@pytest.mark.parametrize(("kept", "message"), [(-1, "no room for"), (100, "at least 256")])
def test_a_file_that_was_cut_short_is_refused(tmp_path, ranks, kept, message):
    file = write(tmp_path, ranks) / "tiktoken.model"
    file.write_text("".join(file.read_text().splitlines(keepends=True)[:kept]))
    with pytest.raises(StartupError, match=message):
        bundle_tokenizer(tmp_path)
