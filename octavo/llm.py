"""`LLM`: a model in the caller's own process, for work that needs no server."""

import logging
import time
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from difflib import get_close_matches
from numbers import Integral
from pathlib import Path
from threading import Lock
from typing import Any, Self, cast

from rich import progress
from rich.console import Console

from gpu_worker.engine import Engine
from octavo.install import require_worker_extra
from octavo.offline import OfflineLoop, Report
from octavo.results import RequestOutput, join_request
from octavo_core.api import checks, limits
from octavo_core.api.call import Chat, Delta, GenerateInput
from octavo_core.api.sampling_params import SamplingParams
from octavo_core.errors import InvalidRequest, StartupError, Unavailable
from octavo_core.frontend.input_processor import Prepared, detokenize, prepare, tokenize
from octavo_core.frontend.output_processor import OutputProcessor
from octavo_core.settings.parallel import ParallelSettings
from octavo_core.settings.router import RouterSettings
from octavo_core.settings.scheduler import PlannerSettings
from octavo_core.settings.worker import WorkerSettings
from octavo_core.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

# Text, token ids, or either under its key in a dict: "prompt" or "prompt_token_ids".
PromptLike = str | Sequence[int] | Mapping[str, Any]
Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """Loads a model from the hub or a folder. Other keywords are the worker's flags.

    llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", max_model_len=2048)
    [result] = llm.generate(["The capital of France is"], SamplingParams(max_tokens=8))
    print(result.outputs[0].text)
    """

    def __init__(
        self, model: str | Path, *, tool_call_parser: str = "auto", **settings: Any
    ) -> None:
        RouterSettings(tool_call_parser=cast(Any, tool_call_parser))  # refuses an unknown name
        self._tool_call_parser = tool_call_parser
        worker, parallel, planner = _split_settings(settings)
        engine = _start_engine(str(model), worker, parallel)
        self._close_engine = weakref.finalize(self, engine.close)
        self._model_spec = engine.spec.model
        self._tokenizer = Tokenizer(engine.tokenizer_bundle) if engine.tokenizer_bundle else None
        self._loop: OfflineLoop | None = OfflineLoop(engine, planner)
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
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """One result for each prompt, in order. All prompts are checked before any is run."""
        given = _as_batch(prompts)
        params = _one_each("sampling_params", sampling_params, SamplingParams(), len(given))
        priorities = _one_each("priority", priority, 0, len(given))
        inputs = [
            GenerateInput(params=each, priority=rank, request_id=str(i), **_prompt_fields(prompt))
            for i, (prompt, each, rank) in enumerate(zip(given, params, priorities, strict=True))
        ]
        return self._run(inputs, use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> list[RequestOutput]:
        """Like `generate`, for one conversation or a list of them."""
        items = checks.sequence("messages", messages, limits.INT32_MAX)
        conversations = [items] if items and isinstance(items[0], Mapping) else items
        options = (add_generation_prompt, continue_final_message)
        chats: list[Any] = [
            Chat(each, tools or (), chat_template_kwargs or {}, *options) for each in conversations
        ]
        return self.generate(chats, sampling_params, use_tqdm=use_tqdm)

    def tokenize(self, prompt: str | Messages) -> list[int]:
        """The ids that `generate` would run for this text, or `chat` for these messages."""
        given = prompt if isinstance(prompt, str) else Chat(prompt)
        ids = tokenize(given, self._model_spec, self._tokenizer, self._tool_call_parser)
        return cast(list[int], ids.tolist())

    def detokenize(self, token_ids: Sequence[int]) -> str:
        return detokenize(token_ids, self._model_spec, self._tokenizer)

    def close(self) -> None:
        """Free the model's memory and end its ranks, as dropping the last reference also does."""
        with self._lock:
            self._loop = None
            self._close_engine()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, inputs: Sequence[GenerateInput], show_progress: bool) -> list[RequestOutput]:
        prepared = [self._prepare(given, len(inputs)) for given in inputs]
        total = sum(len(each.requests) for each in prepared)
        with self._lock:
            if self._loop is None:
                raise Unavailable("This LLM is closed; make a new one.")
            if self._loop.broken:
                raise Unavailable("This LLM was stopped in mid-step; close it and make a new one.")
            with _progress_bar(total, show_progress) as report:
                choices = self._loop.run(prepared, report)
        return list(map(_result, inputs, prepared, choices))

    def _prepare(self, given: GenerateInput, batch: int) -> Prepared:
        try:
            return prepare(given, self._model_spec, self._tokenizer, self._tool_call_parser)
        except InvalidRequest as error:
            where = f" (in prompt {given.request_id} of the batch)" if batch > 1 else ""
            raise type(error)(error.field, error.reason + where) from None


def _split_settings(
    given: Mapping[str, Any],
) -> tuple[WorkerSettings, ParallelSettings, PlannerSettings]:
    groups = (WorkerSettings, ParallelSettings, PlannerSettings)
    names = [[field.name for field in fields(group)] for group in groups]
    known = [name for group in names for name in group]
    for name in given:
        if name not in known:
            hints = "".join(f"; did you mean {n}?" for n in get_close_matches(name, known, 1))
            raise StartupError(f"LLM has no setting called {name}{hints or '.'}")
    worker, parallel, planner = ({n: given[n] for n in group if n in given} for group in names)
    return WorkerSettings(**worker), ParallelSettings(**parallel), PlannerSettings(**planner)


def _start_engine(model: str, worker: WorkerSettings, parallel: ParallelSettings) -> Engine:
    require_worker_extra()
    if parallel.node_rank:
        raise StartupError("LLM runs on node 0; start the other nodes with `octavo worker`.")
    from gpu_worker.multiproc.launch import start_engine

    return start_engine(model, worker, parallel)


def _as_batch(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts]
    items = list(prompts.tolist() if hasattr(prompts, "tolist") else prompts)  # arrays, tensors
    return [items] if items and isinstance(items[0], Integral) else items


def _prompt_fields(prompt: Any) -> dict[str, Any]:
    if not isinstance(prompt, Mapping):
        return {"prompt": prompt.tolist() if hasattr(prompt, "tolist") else prompt}
    kinds = prompt.keys() - {"cache_salt"}
    if not kinds or not kinds <= {"prompt", "prompt_token_ids"}:
        reason = "a dict holds prompt or prompt_token_ids, and may hold cache_salt; see LLM.chat"
        raise InvalidRequest("prompt", reason)
    inner = prompt["prompt_token_ids" if "prompt_token_ids" in kinds else "prompt"]
    return _prompt_fields(inner) | {"cache_salt": prompt.get("cache_salt") or ""}


def _one_each(field: str, given: Any, default: Any, count: int) -> Sequence[Any]:
    if not isinstance(given, list | tuple):
        return [default if given is None else given] * count
    if len(given) != count:
        raise InvalidRequest(field, f"has {len(given)} items for {count} prompts")
    return given


def _result(
    given: GenerateInput, prepared: Prepared, choices: Sequence[OutputProcessor]
) -> RequestOutput:
    result = join_request(
        [_deltas(choice) for choice in choices],
        request_id=given.request_id,
        prompt=given.prompt,
        prompt_token_ids=prepared.prompt.tolist(),
        with_prompt_logprobs=given.params.prompt_logprobs is not None,
    )
    for choice, output in zip(choices, result.outputs, strict=True):
        if choice.error:
            logger.warning("prompt %s failed: %s", given.request_id, choice.error)
            output.finish_reason, output.error = "error", str(choice.error)
    return result


def _deltas(choice: OutputProcessor) -> list[Delta]:
    # `take` raises only once there is no output left to give.
    return [delta] if choice.output and (delta := choice.take()) else []


@contextmanager
def _progress_bar(total: int, shown: bool) -> Iterator[Report]:
    bar = progress.Progress(
        "Generating",
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        "{task.fields[rate]:,.0f} output tokens/s",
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
