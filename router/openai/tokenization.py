"""/tokenize, /detokenize and /tokenizer_info, in vLLM's shapes."""

from collections.abc import Iterator
from typing import Any

from pydantic_core import to_json

from octavo_core.frontend import input_processor
from octavo_core.frontend.input_processor import need_tokenizer
from octavo_core.frontend.prompt_tokens import SLICE_TOKENS
from octavo_core.protocol.request import Ints
from router.api.schema import as_array
from router.api.token_query import TokenQuery
from router.dispatch import ResolvedModel
from router.openai.chat import chat_of
from router.openai.requests import DetokenizeRequest, TokenizeChatRequest, TokenizeTextRequest
from router.openai.schemas import Detokenized, Tokenized, TokenizerInfo


def shape_of(body: dict[str, Any]) -> type[TokenizeTextRequest | TokenizeChatRequest]:
    return TokenizeTextRequest if body.get("messages") is None else TokenizeChatRequest


def tokenize(
    request: TokenizeTextRequest | TokenizeChatRequest, model: ResolvedModel
) -> TokenQuery[bytes]:
    """The very ids that a completion or a chat with the same fields would run."""
    tokenizer = need_tokenizer(model.tokenizer, "model")

    def reply(ids: Ints) -> bytes:
        texts = map(tokenizer.token_text, _each(ids))
        body: Tokenized = {
            "count": len(ids),
            "max_model_len": model.model_spec.max_model_len,
            "tokens": as_array(_each(ids)),
            "token_strs": as_array(texts) if request.return_token_strs else None,
        }
        return to_json(body)

    prompt = chat_of(request) if isinstance(request, TokenizeChatRequest) else request.prompt
    return TokenQuery(prompt, reply, request.add_special_tokens)


def _each(ids: Ints) -> Iterator[int]:
    """While `to_json` reads from this, other threads can run."""
    for start in range(0, len(ids), SLICE_TOKENS):
        yield from ids[start : start + SLICE_TOKENS].tolist()


def detokenize(request: DetokenizeRequest, model: ResolvedModel) -> Detokenized:
    return {"prompt": input_processor.detokenize(request.tokens, *model)}


def tokenizer_info(model: ResolvedModel) -> TokenizerInfo:
    tokenizer = need_tokenizer(model.tokenizer, "model")
    special = tokenizer.special_tokens
    return {
        "tokenizer_class": tokenizer.class_name,
        "bos_token": special.get("bos_token"),
        "eos_token": special.get("eos_token"),
        "pad_token": special.get("pad_token"),
        "unk_token": special.get("unk_token"),
        "chat_template": tokenizer.template.source(),
        "model_max_length": model.model_spec.max_model_len,
    }
