"""`LLM`: a model in the caller's own process, for work that needs no server."""

import logging
import secrets
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import partial
from operator import index
from pathlib import Path
from random import Random
from threading import Lock
from typing import TYPE_CHECKING, Any, Self, cast

from rich import progress
from rich.console import Console

from gpu_worker.engine import Engine
from gpu_worker.platform.openmp import shortened_spinning
from octavo.install import require_worker_extra
from octavo.llm_adapters import LLMAdapters
from octavo.llm_arguments import (
    as_batch,
    check_call_options,
    one_each,
    pooling_fields,
    prompt_fields,
    read_settings,
    tokenization_fields,
)
from octavo.llm_images import BatchImages
from octavo.lora_request import LoRARequest
from octavo.offline import OfflineLoop, Report
from octavo.results import (
    EmbeddingOutput,
    EmbeddingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
    join_request,
)
from octavo_core.api import checks, limits
from octavo_core.api.call import Chat, Delta, GenerateInput, tool_choice_of
from octavo_core.api.pooling import GENERATING, PoolingInput, check_task, fields_of
from octavo_core.api.pooling_params import PoolingParams
from octavo_core.api.sampling_params import SamplingParams
from octavo_core.errors import InvalidRequest, RequestFailed, StartupError, Unavailable
from octavo_core.frontend.input_processor import Prepared, detokenize, prepare, tokenize
from octavo_core.frontend.output_processor import OutputProcessor
from octavo_core.frontend.pooling import finish_pooling, prepare_pooling
from octavo_core.frontend.prompt_tokens import need_tokenizer
from octavo_core.frontend.resolve_sampling import with_defaults
from octavo_core.protocol.adapters import AdapterSpec
from octavo_core.settings.parallel import ParallelSettings
from octavo_core.settings.parsers import Parsers
from octavo_core.settings.vllm.rules import Unsupported
from octavo_core.settings.worker import WorkerSettings
from octavo_core.text.template import ChatTemplate, read_override
from octavo_core.text.tokenizer import Tokenizer, load_with_transformers

logger = logging.getLogger(__name__)

# Text, token ids, or either under its key in a dict: "prompt" or "prompt_token_ids".
PromptLike = str | Sequence[int] | Mapping[str, Any]
Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None

KV_SAVE_SECONDS = 60.0  # the longest that closing spends on writing the cache to the disk tier

_LACKING_METHODS = {
    **dict.fromkeys(("encode", "classify", "reward"), "pooling other than embed and score"),
    **dict.fromkeys(("sleep", "wake_up"), "a sleep mode"),
    **dict.fromkeys(("llm_engine", "collective_rpc", "apply_model"), "vLLM's engine"),
    "beam_search": "beam search",
}


class LLM:
    """Loads a model from the hub or a folder. Other keywords are the worker's flags.

    llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", max_model_len=2048)
    [result] = llm.generate(["The capital of France is"], SamplingParams(max_tokens=8))
    print(result.outputs[0].text)
    """

    def __init__(
        self,
        model: str | Path,
        *,
        tool_call_parser: str = "auto",
        reasoning_parser: str = "auto",
        allowed_media_domains: Sequence[str] | None = None,
        seed: int | None = None,
        **settings: Any,
    ) -> None:
        """`seed` fixes the draws of those requests that have no seed of their own."""
        domains = allowed_media_domains or ()
        self._domains = (domains,) if isinstance(domains, str) else tuple(domains)
        worker, parallel, planner = read_settings(
            settings,
            tool_call_parser=tool_call_parser,
            reasoning_parser=reasoning_parser,
            allowed_media_domains=self._domains,
        )
        self._parsers = Parsers(tool_call_parser, reasoning_parser)
        self._seeds = None if seed is None else Random(index(seed))
        self._model, self._worker = str(model), worker
        engine = _start_engine(self._model, worker, parallel)
        self._close_engine = weakref.finalize(self, _close_engine, engine)
        self._model_spec = engine.spec.model
        self._tokenizer = Tokenizer(engine.tokenizer_bundle) if engine.tokenizer_bundle else None
        self._transformers_tokenizer: Any = None
        self._tenant = ""  # tenants share no cached prefix
        self._loop: OfflineLoop | None = OfflineLoop(engine, planner)
        self._adapters = LLMAdapters(engine.adapters, max(worker.max_cpu_loras, worker.max_loras))
        self._image_store = engine.images
        self._lock = Lock()

    @property
    def max_model_len(self) -> int:
        return self._model_spec.max_model_len

    def generate(
        self,
        prompts: PromptLike | Iterable[PromptLike],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **vllm_options: Any,
    ) -> list[RequestOutput]:
        """One result for each prompt, in order. All prompts are checked before any is run."""
        check_call_options("generate", vllm_options)
        shared = tokenization_fields(tokenization_kwargs)
        given = [prompt_fields(prompt) | shared for prompt in as_batch(prompts)]
        inputs = self._inputs(given, sampling_params, priority)
        return self._run(inputs, lora_request, self._tokenizer, use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
        documents: Sequence[Mapping[str, Any]] | None = None,
        reasoning_effort: str | None = None,
        chat_template: str | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **vllm_options: Any,
    ) -> list[RequestOutput]:
        """Like `generate`, for one conversation or a list of them."""
        check_call_options("chat", vllm_options)
        shared = tokenization_fields(tokenization_kwargs)
        chat_of = partial(
            Chat,
            tools=tools or (),
            template_kwargs=chat_template_kwargs or {},
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tool_choice=tool_choice_of(tool_choice, tools),
            parallel_tool_calls=checks.boolean("parallel_tool_calls", parallel_tool_calls),
            documents=documents or (),
            reasoning_effort=reasoning_effort,
            add_special_tokens=shared.get("add_special_tokens", False),
        )
        items = checks.sequence("messages", messages, limits.INT32_MAX)
        conversations = [items] if items and isinstance(items[0], Mapping) else items
        given = [{"prompt": chat_of(each), **shared} for each in conversations]
        tokenizer = self._tokenizer
        if chat_template is not None:
            tokenizer = _with_template(need_tokenizer(tokenizer, "chat_template"), chat_template)
        inputs = self._inputs(given, sampling_params, None)
        return self._run(inputs, lora_request, tokenizer, use_tqdm)

    def embed(
        self,
        prompts: PromptLike | Iterable[PromptLike],
        *,
        pooling_params: PoolingParams | None = None,
        use_tqdm: bool = True,
        lora_request: LoRARequest | None = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """One embedding for each prompt, in order."""
        given = fields_of(pooling_params) | pooling_fields(
            prompts, truncate_prompt_tokens, tokenization_kwargs
        )
        with checks.aliased({"input": "prompts"}):
            vectors, ids = self._pool(PoolingInput(**given), lora_request, use_tqdm)
        return [
            EmbeddingRequestOutput(str(i), EmbeddingOutput(vector), ids[i])
            for i, vector in enumerate(vectors)
        ]

    def score(
        self,
        queries: str | Iterable[str],
        documents: str | Iterable[str],
        /,
        *,
        pooling_params: PoolingParams | None = None,
        use_tqdm: bool = True,
        lora_request: LoRARequest | None = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[ScoringRequestOutput]:
        """Each document's score for the one query, or for its own. An embedder gives cosines."""
        given = fields_of(pooling_params) | pooling_fields(
            documents, truncate_prompt_tokens, tokenization_kwargs
        )
        asked = [prompt_fields(query)["prompt"] for query in as_batch(queries)]
        scores, ids = self._pool(PoolingInput(queries=asked, **given), lora_request, use_tqdm)
        if apart := len(ids) - len(scores):  # the queries were embedded on their own
            ids = [ids[i % apart] + own for i, own in enumerate(ids[apart:])]
        return [
            ScoringRequestOutput(str(i), ScoringOutput(score), ids[i])
            for i, score in enumerate(scores)
        ]

    def get_tokenizer(self) -> Any:
        """transformers' tokenizer of the model, with the chat template that `chat` uses."""
        template = need_tokenizer(self._tokenizer, "get_tokenizer").template
        if self._transformers_tokenizer is None:
            self._transformers_tokenizer = _load_tokenizer(self._model, self._worker)
            if self._worker.chat_template is not None:
                self._transformers_tokenizer.chat_template = template.source()
        return self._transformers_tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """The settings of a request that gives none."""
        return with_defaults(SamplingParams(), self._model_spec)

    def reset_prefix_cache(self) -> bool:
        """No later prompt finds what an earlier one has cached."""
        self._tenant = secrets.token_hex(8)  # new to the disk tier too
        return True

    def tokenize(self, prompt: str | Messages) -> list[int]:
        """The ids that `generate` would run for this text, or `chat` for these messages."""
        given = prompt if isinstance(prompt, str) else Chat(prompt)
        images = self._batch_images().of(GenerateInput(prompt=given, tenant=self._tenant))
        model = self._model_spec, self._tokenizer, self._parsers.tool_call
        ids = tokenize(given, *model, images=images)
        return cast(list[int], ids.tolist())

    def detokenize(self, token_ids: Sequence[int]) -> str:
        return detokenize(token_ids, self._model_spec, self._tokenizer)

    def close(self) -> None:
        """Free the model's memory and end its ranks, as dropping the last reference also does."""
        with self._lock:
            self._loop, self._adapters = None, LLMAdapters(None, 0)
            self._image_store = None
            self._close_engine()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    if not TYPE_CHECKING:  # a type checker would take any attribute to exist

        def __getattr__(self, name):
            missing = f"LLM has no attribute {name!r}"
            if feature := _LACKING_METHODS.get(name):
                missing += f": it {Unsupported(feature)}"
            raise AttributeError(missing, name=name, obj=self)

    def _inputs(
        self, given: Sequence[dict[str, Any]], params: Params, priority: Sequence[int] | None
    ) -> list[GenerateInput]:
        each_params = one_each("sampling_params", params, SamplingParams(), len(given))
        priorities = one_each("priority", priority, 0, len(given))
        tenant = self._tenant
        rows = zip(given, map(self._seeded, each_params), priorities, strict=True)
        return [
            GenerateInput(params=each, priority=rank, request_id=str(i), tenant=tenant, **fields)
            for i, (fields, each, rank) in enumerate(rows)
        ]

    def _seeded(self, params: Any) -> Any:
        if self._seeds and isinstance(params, SamplingParams) and params.seed is None:
            return replace(params, seed=self._seeds.getrandbits(48))
        return params

    def _run(
        self,
        inputs: Sequence[GenerateInput],
        lora_request: Adapters,
        tokenizer: Tokenizer | None,
        show_progress: bool,
    ) -> list[RequestOutput]:
        check_task(self._model_spec, GENERATING)
        arrived = time.monotonic()
        lora_requests = one_each("lora_request", lora_request, None, len(inputs))
        with self._using_loop() as loop:
            adapters, images = self._adapters.resolve(lora_requests), self._batch_images()
            prepared = [
                self._prepare(given, adapter, tokenizer, images, len(inputs))
                for given, adapter in zip(inputs, adapters, strict=True)
            ]
            _warn_of_unused(prepared)
            total = sum(len(each.requests) for each in prepared)
            with _progress_bar(total, show_progress) as report:
                choices = loop.run(prepared, report, arrived)
        return list(map(_result, inputs, prepared, choices, lora_requests))

    def _pool(
        self, given: PoolingInput, lora_request: LoRARequest | None, show_progress: bool
    ) -> tuple[list[Any], list[list[int]]]:
        """The embeddings or the scores, and the ids of each request."""
        check_task(self._model_spec, given.tasks)
        if not given.texts:
            return [], []
        if not isinstance(lora_request, LoRARequest | None):
            raise checks.wrong_type("lora_request", "one LoRARequest", lora_request)
        arrived, given = time.monotonic(), replace(given, tenant=self._tenant)
        with self._using_loop() as loop:
            [adapter] = self._adapters.resolve([lora_request])
            model = self._model_spec, self._tokenizer, adapter
            prepared = prepare_pooling(given, *model, limited=False)
            with _progress_bar(len(prepared.requests), show_progress, generates=False) as report:
                [choices] = loop.run([prepared], report, arrived)
        if failed := next((choice for choice in choices if choice.error), None):
            raise RequestFailed(f"Input {failed.index} failed: {failed.error}")
        values = finish_pooling(given, prepared, choices).values
        return values.tolist(), [request.prompt.tolist() for request in prepared.requests]

    @contextmanager
    def _using_loop(self) -> Iterator[OfflineLoop]:
        with self._lock:
            if self._loop is None:
                raise Unavailable("This LLM is closed; make a new one.")
            if self._loop.broken:
                raise Unavailable("This LLM was stopped in mid-step; close it and make a new one.")
            yield self._loop

    def _batch_images(self) -> BatchImages:
        return BatchImages(self._model_spec, self._image_store, self._domains)

    def _prepare(
        self,
        given: GenerateInput,
        adapter: AdapterSpec | None,
        tokenizer: Tokenizer | None,
        images: BatchImages,
        batch: int,
    ) -> Prepared:
        """A `max_tokens` that passes the end of the context stops there, and costs no batch."""
        model = self._model_spec, tokenizer, self._parsers, adapter
        try:
            return prepare(replace(given, clamp_max_tokens=True), *model, images.of(given))
        except InvalidRequest as error:
            where = f" (in prompt {given.request_id} of the batch)" if batch > 1 else ""
            raise type(error)(error.field, error.reason + where) from None


def _warn_of_unused(prepared: Sequence[Prepared]) -> None:
    for name in sorted({name for each in prepared for name in each.ignored_fields}):
        logger.warning("%s has no effect on this model.", name)
    for path in sorted({path for each in prepared for path in each.dropped_keywords}):
        logger.warning("No grammar can enforce %r, so it has no effect.", path)


def _with_template(tokenizer: Tokenizer, template: str) -> Tokenizer:
    try:
        source = read_override(template)
    except StartupError as error:
        raise InvalidRequest("chat_template", str(error).removeprefix("--chat-template ")) from None
    changed = copy(tokenizer)
    changed.template = ChatTemplate({"default": source}, tokenizer.special_tokens)
    return changed


def _load_tokenizer(model: str, worker: WorkerSettings) -> Any:
    from gpu_worker.checkpoint.checkpoint import open_checkpoint

    return load_with_transformers(open_checkpoint(model, worker).tokenizer_folder)


def _close_engine(engine: Engine) -> None:
    try:
        if engine.kv_connector:
            engine.kv_connector.leave(KV_SAVE_SECONDS, awaits_peers=False)
    finally:
        engine.close()


def _start_engine(model: str, worker: WorkerSettings, parallel: ParallelSettings) -> Engine:
    require_worker_extra()
    if parallel.node_rank:
        raise StartupError("LLM runs on node 0; start the other nodes with `octavo worker`.")
    with shortened_spinning():
        from gpu_worker.multiproc.launch import start_engine

        return start_engine(model, worker, parallel)


def _result(
    given: GenerateInput,
    prepared: Prepared,
    choices: Sequence[OutputProcessor],
    lora_request: LoRARequest | None,
) -> RequestOutput:
    result = join_request(
        [_deltas(choice) for choice in choices],
        request_id=given.request_id,
        prompt=prepared.prompt_text,
        prompt_token_ids=prepared.prompt.tolist(),
        params=given.params,
    )
    result.lora_request = lora_request
    for choice, output in zip(choices, result.outputs, strict=True):
        if choice.error:
            logger.warning("prompt %s failed: %s", given.request_id, choice.error)
            output.finish_reason, output.error = "error", str(choice.error)
    return result


def _deltas(choice: OutputProcessor) -> list[Delta]:
    # `take` raises only once there is no output left to give.
    return [delta] if choice.output and (delta := choice.take()) else []


@contextmanager
def _progress_bar(total: int, shown: bool, generates: bool = True) -> Iterator[Report]:
    bar = progress.Progress(
        "Generating" if generates else "Processing",
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        "{task.fields[rate]:,.0f} output tokens/s" if generates else "",
        console=Console(stderr=True),
        refresh_per_second=4,
        redirect_stdout=False,
        disable=not shown,
    )
    task, start, generated = bar.add_task("", total=total, rate=0), time.perf_counter(), 0

    def report(ended: int, tokens: int) -> None:
        nonlocal generated
        generated += tokens
        bar.update(task, advance=ended, rate=generated / (time.perf_counter() - start))

    with bar:
        yield report
