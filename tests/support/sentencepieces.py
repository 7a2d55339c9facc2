"""A SentencePiece model that the library itself trains."""

import sentencepiece

from tests.support.programs import ROOT


def train_sentencepiece(folder, **options):
    """The library's tokenizer, and the keys that describe it in a GGUF file."""
    sentencepiece.SentencePieceTrainer.train(
        input=ROOT / "LICENSE",
        model_prefix=folder / "trained",
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
        num_threads=1,
        **options,
    )
    original = sentencepiece.SentencePieceProcessor(str(folder / "trained.model"))
    ids = range(original.vocab_size())
    kinds = [2 if n == 0 else 3 if n < 3 else 6 if original.is_byte(n) else 1 for n in ids]
    tokens, scores = [*map(original.id_to_piece, ids)], [*map(original.get_score, ids)]
    return original, {"model": "llama", "tokens": tokens, "token_type": kinds, "scores": scores}
