"""What `LLM` is given, in our form or vLLM's, as settings and inputs."""

import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from difflib import get_close_matches
from numbers import Integral
from os import PathLike, fspath
from typing import Any, NamedTuple, NotRequired, TypedDict

from octavo_core.api import checks
from octavo_core.api.call import ImagePrompt
from octavo_core.api.vllm_arguments import convert
from octavo_core.errors import InvalidRequest, StartupError
from octavo_core.settings.parallel import ParallelSettings
from octavo_core.settings.router import RouterSettings
from octavo_core.settings.scheduler import PlannerSettings
from octavo_core.settings.vllm.flags import RULES
from octavo_core.settings.vllm.rules import Harmless, Lacking, Rule, each
from octavo_core.settings.vllm.translate import translate
from octavo_core.settings.worker import WorkerSettings

logger = logging.getLogger(__name__)


class TextPrompt(TypedDict):
    prompt: str
    multi_modal_data: NotRequired[Mapping[str, Any]]  # {"image": one, or a list}
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: Sequence[int]
    cache_salt: NotRequired[str]


class LLMSettings(NamedTuple):
    worker: WorkerSettings
    parallel: ParallelSettings
    planner: PlannerSettings


_GROUPS = (WorkerSettings, ParallelSettings, PlannerSettings)
_FOR_ALL_IMAGES = Harmless("the image processor is set once, by that keyword of LLM()")
_CALL_RULES: dict[str, Rule] = {
    "chat_template_content_format": RULES["chat_template_content_format"],
    "mm_processor_kwargs": _FOR_ALL_IMAGES,
}
_PROMPT_RULES: dict[str, Rule] = {
    "mm_processor_kwargs": _FOR_ALL_IMAGES,
    "multi_modal_uuids": Harmless("an image is known by the digest of its bytes"),
    **each("encoder_prompt decoder_prompt", Lacking("encoder-decoder models")),
    "prompt_embeds": Lacking("prompts given as embeddings"),
}
_TOKENIZATION_KEYS = ("add_special_tokens", "truncate_prompt_tokens", "truncation_side")


def read_settings(given: Mapping[str, Any], **of_router: Any) -> LLMSettings:
    """Errors name the keyword, where the settings' own name the flag."""
    names = [[field.name for field in fields(group)] for group in _GROUPS]
    known = [name for group in names for name in group]
    paths = {name: fspath(value) for name, value in given.items() if isinstance(value, PathLike)}
    try:
        RouterSettings(**of_router)
        options, notes = translate({**given, **paths}, [*known, "data_parallel_size"])
        if options.pop("data_parallel_size", 1) != 1:
            raise StartupError("LLM is one replica; for data_parallel_size, use `octavo serve`.")
        if options.get("lora_modules"):
            raise StartupError("LLM has no lora_modules; give generate or chat a lora_request.")
        if options.get("role", "both") != "both":
            raise StartupError("LLM does the whole job; role is for a fleet's workers.")
        if options.get("max_image_memory") not in (None, PlannerSettings.max_image_memory):
            raise StartupError("LLM holds what it is given; max_image_memory is for a scheduler.")
        for name in options.keys() - known:
            close = get_close_matches(name, [*known, *RULES], 1)
            hint = f"; did you mean {close[0]}?" if close else "."
            raise StartupError(f"LLM has no setting called {name}{hint}")
        worker, parallel, planner = ({n: options[n] for n in ns if n in options} for ns in names)
        settings = WorkerSettings(**worker), ParallelSettings(**parallel)
        result = LLMSettings(*settings, PlannerSettings(**planner))
        if not planner.get("enable_prefix_caching", True):
            settings[0].refuse_kv_tiers()
    except StartupError as error:
        raise StartupError(as_keywords(str(error))) from None
    for note in notes:
        logger.warning("%s", as_keywords(note))
    return result


def as_keywords(message: str) -> str:
    """A message with `LLM`'s keywords in place of flags."""
    return re.sub(r"(?<![\w/-])--([a-z][a-z\d-]*)", lambda flag: flag[1].replace("-", "_"), message)


def check_call_options(method: str, given: Mapping[str, Any]) -> None:
    """For the keywords of `generate` and `chat` that only vLLM has a use for."""
    for name in convert(given, _CALL_RULES):
        raise TypeError(f"LLM.{method}() got an unexpected keyword argument {name!r}")


def tokenization_fields(given: Mapping[str, Any] | None) -> dict[str, Any]:
    for name in (given or {}).keys() - _TOKENIZATION_KEYS:
        reason = f"may hold {', '.join(_TOKENIZATION_KEYS)}, but not {name}"
        raise InvalidRequest("tokenization_kwargs", reason)
    return {name: value for name, value in (given or {}).items() if value is not None}


def as_batch(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    items = list(prompts.tolist() if hasattr(prompts, "tolist") else prompts)  # arrays, tensors
    return [items] if items and isinstance(items[0], Integral) else items


def prompt_fields(prompt: Any) -> dict[str, Any]:
    if not isinstance(prompt, Mapping):
        return {"prompt": prompt.tolist() if hasattr(prompt, "tolist") else prompt}
    kinds = convert(prompt, _PROMPT_RULES).keys() - {"cache_salt", "multi_modal_data"}
    if not kinds or not kinds <= {"prompt", "prompt_token_ids"}:
        reason = "a dict holds prompt or prompt_token_ids, and may hold cache_salt; see LLM.chat"
        raise InvalidRequest("prompt", reason)
    inner = prompt["prompt_token_ids" if "prompt_token_ids" in kinds else "prompt"]
    if images := _images_in(prompt.get("multi_modal_data") or {}):
        if not isinstance(inner, str):
            raise InvalidRequest("multi_modal_data", "needs a prompt of text, not of token ids")
        inner = ImagePrompt(inner, images)
    return prompt_fields(inner) | {"cache_salt": prompt.get("cache_salt") or ""}


def _images_in(media: object) -> Sequence[object]:
    if not isinstance(media, Mapping):
        raise checks.wrong_type("multi_modal_data", 'a dict such as {"image": ...}', media)
    lists = {
        kind: given if isinstance(given, list | tuple) else [given]
        for kind, given in media.items()
        if given is not None
    }
    for kind in lists.keys() - {"image"}:
        if lists[kind]:
            raise InvalidRequest(f"multi_modal_data.{kind}", "is not supported; only images are")
    return lists.get("image", ())


def pooling_fields(
    prompts: Any, truncate_prompt_tokens: int | None, tokenization_kwargs: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Of a `PoolingInput`. vLLM has had three places for the truncation, and each works."""
    given = [prompt_fields(prompt) for prompt in as_batch(prompts)]
    if any(isinstance(each["prompt"], ImagePrompt) for each in given):
        raise InvalidRequest(
            "multi_modal_data", "is not supported; only text is embedded or scored"
        )
    if len(salts := {each.get("cache_salt", "") for each in given}) > 1:
        raise InvalidRequest("cache_salt", "must be the same for all the prompts of a call")
    truncation = {"truncate_prompt_tokens": truncate_prompt_tokens}
    shared = tokenization_fields(truncation) | tokenization_fields(tokenization_kwargs)
    return {"texts": [each["prompt"] for each in given], "cache_salt": "".join(salts), **shared}


def one_each(field: str, given: Any, default: Any, count: int) -> Sequence[Any]:
    if not isinstance(given, list | tuple):
        return [default if given is None else given] * count
    if len(given) != count:
        raise InvalidRequest(field, f"has {len(given)} items for {count} prompts")
    return given
