"""Octavo: an inference server for open-weight language models.

`LLM` runs a model in this process; `Client` and `AsyncClient` call a server. Everything outside
`__all__` is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from octavo.lora_request import LoRARequest
from octavo.results import (
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    ModelInfo,
    RequestOutput,
    RerankResult,
    ScoringOutput,
    ScoringRequestOutput,
    TimedOut,
)
from octavo_core.api.call import Delta, Receipt, TokenLogprob, Usage
from octavo_core.api.events import ToolCall
from octavo_core.api.pooling_params import PoolingParams
from octavo_core.api.sampling_params import SamplingParams
from octavo_core.api.vllm_arguments import StructuredOutputsParams
from octavo_core.errors import (
    ContextTooLong,
    InvalidRequest,
    ModelNotFound,
    OctavoError,
    Overloaded,
    RateLimited,
    RequestFailed,
    StartupError,
    Unauthenticated,
    Unavailable,
)

if TYPE_CHECKING:
    from octavo.client import AsyncClient, Client
    from octavo.llm import LLM
    from octavo.llm_arguments import TextPrompt, TokensPrompt

__all__ = [
    "LLM",
    "AsyncClient",
    "Client",
    "CompletionOutput",
    "ContextTooLong",
    "Delta",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "InvalidRequest",
    "LoRARequest",
    "Logprob",
    "ModelInfo",
    "ModelNotFound",
    "OctavoError",
    "Overloaded",
    "PoolingParams",
    "RateLimited",
    "Receipt",
    "RequestFailed",
    "RequestOutput",
    "RerankResult",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StartupError",
    "StructuredOutputsParams",
    "TextPrompt",
    "TimedOut",
    "TokenLogprob",
    "TokensPrompt",
    "ToolCall",
    "Unauthenticated",
    "Unavailable",
    "Usage",
]

# These bring gRPC, a tokenizer or the settings along, so each is imported when it is first named.
_HOMES = {"LLM": "octavo.llm", "Client": "octavo.client", "AsyncClient": "octavo.client"}
_HOMES |= dict.fromkeys(("TextPrompt", "TokensPrompt"), "octavo.llm_arguments")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'octavo' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
