"""/tokenize, /detokenize and /tokenizer_info, in vLLM's shapes."""

from typing import Any

from octavo_core.api.call import Prompt
from octavo_core.chat.conversation import chat_of
from octavo_core.chat.template_probe import TemplateProbe
from octavo_core.frontend import input_processor
from router.openai.job import Context
from router.openai.requests import DetokenizeRequest, TokenizeChatRequest, TokenizeTextRequest
from router.openai.schemas import Detokenized, Tokenized, TokenizerInfo


def shape_of(body: dict[str, Any]) -> type[TokenizeTextRequest | TokenizeChatRequest]:
    return TokenizeTextRequest if body.get("messages") is None else TokenizeChatRequest


def tokenize(
    request: TokenizeTextRequest | TokenizeChatRequest, context: Context, dialects: TemplateProbe
) -> Tokenized:
    """The very ids that a completion or a chat with the same fields would run."""
    tokenizer = context.need_tokenizer("model")
    prompt: Prompt
    if isinstance(request, TokenizeChatRequest):
        prompt = chat_of(request, tokenizer.template, dialects.of(tokenizer.template))
    else:
        prompt = request.prompt
    ids = input_processor.tokenize(
        prompt, context.model_spec, tokenizer, request.add_special_tokens
    ).tolist()
    return {
        "count": len(ids),
        "max_model_len": context.model_spec.max_model_len,
        "tokens": ids,
        "token_strs": list(map(tokenizer.token_text, ids)) if request.return_token_strs else None,
    }


def detokenize(request: DetokenizeRequest, context: Context) -> Detokenized:
    return {
        "prompt": input_processor.detokenize(request.tokens, context.model_spec, context.tokenizer)
    }


def tokenizer_info(context: Context) -> TokenizerInfo:
    tokenizer = context.need_tokenizer("model")
    special = tokenizer.special_tokens
    return {
        "bos_token": special.get("bos_token"),
        "eos_token": special.get("eos_token"),
        "pad_token": special.get("pad_token"),
        "unk_token": special.get("unk_token"),
        "chat_template": tokenizer.template.source(),
        "model_max_length": context.model_spec.max_model_len,
    }
