"""Tokenizers of both kinds for tests of text handling, and a short way to prepare a call."""

import json
from dataclasses import fields
from functools import cache

from tokenizers import AddedToken, decoders, models, normalizers, processors
from tokenizers import Tokenizer as Backend

from octavo_core.api.call import GenerateInput
from octavo_core.api.sampling_params import SamplingParams
from octavo_core.frontend.input_processor import prepare
from octavo_core.protocol.replica import ModelSpec
from octavo_core.text.tokenizer import Tokenizer
from tests.support.bundles import edited_bundle
from tests.support.fake_engine import EOS, MODEL, VOCAB_SIZE, smollm_bundle

MODEL_SPEC = ModelSpec(
    name="model",
    identity="identity",
    vocab_size=VOCAB_SIZE,
    max_model_len=256,
    block_size=4,
    eos_ids=(EOS,),
)
BOS_TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{% endfor %}"
_WORDS = ["▁hello", "▁world", "▁the", "ing", "▁▁", "é"]


def smollm_folder():
    from gpu_worker.checkpoint.hub import fetch_tokenizer

    return fetch_tokenizer(MODEL)


@cache
def smollm():
    """SmolLM2's byte-level BPE."""
    return Tokenizer(smollm_bundle())


def smollm_with(*, template=None, added=(), special=()):
    """The same with another template or more tokens, as its fine-tuned relatives have."""
    return Tokenizer(edited_bundle(smollm_bundle(), template, added=added, special=special))


def write_sentencepiece(folder, **config):
    """A small tokenizer built as Llama 2's and Mistral's are: ▁ for space, byte fallback, BOS."""
    merges = [(word[:end], word[end]) for word in _WORDS for end in range(1, len(word))]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*"".join(_WORDS), *(left + right for left, right in merges)]
    vocabulary = {piece: i for i, piece in enumerate(dict.fromkeys(pieces))}
    backend = Backend(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    backend.add_special_tokens([AddedToken(piece, normalized=False) for piece in pieces[:3]])
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.save(str(folder / "tokenizer.json"))
    usual = {
        "tokenizer_class": "LlamaTokenizer",
        "add_bos_token": True,
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "chat_template": BOS_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(usual | config))
    return folder


def prepared(prompt="Once upon a time", *, model_spec=MODEL_SPEC, tokenizer=..., **options):
    """Keyword arguments are fields of `SamplingParams` or of `GenerateInput`."""
    names = {field.name for field in fields(SamplingParams)} & options.keys()
    params = SamplingParams(**{name: options.pop(name) for name in names})
    tokenizer = smollm() if tokenizer is ... else tokenizer
    return prepare(GenerateInput(prompt=prompt, params=params, **options), model_spec, tokenizer)


def sampling_of(*arguments, **options):
    return prepared(*arguments, **options).requests[0].sampling
