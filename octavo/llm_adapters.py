"""The LoRA adapters that an `LLM` has read, by the requests that named them."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike, fspath

from gpu_worker.engine import AdapterStore
from octavo.llm_arguments import as_keywords
from octavo.lora_request import LoRARequest
from octavo_core.errors import InvalidRequest
from octavo_core.protocol.adapters import AdapterSpec
from octavo_core.settings.adapter_limits import MAX_ADAPTERS

_Key = tuple[str, int, str]


class LLMAdapters:
    def __init__(self, store: AdapterStore | None, most_kept: int) -> None:
        """It keeps all the adapters of one call, and of earlier ones up to `most_kept` in all."""
        self._store, self._most_kept = store, most_kept
        self._specs: dict[_Key, AdapterSpec] = {}  # least recently used first

    def resolve(self, requests: Sequence[LoRARequest | None]) -> list[AdapterSpec | None]:
        """The adapter of each prompt of a call. No other call may be under way."""
        keys = [None if each is None else _key(each) for each in requests]
        if not (wanted := dict.fromkeys(filter(None, keys))):
            return [None] * len(keys)
        if (store := self._store) is None:
            raise InvalidRequest("lora_request", "needs LLM(..., enable_lora=True)")
        if len(wanted) > MAX_ADAPTERS:
            reason = f"names {len(wanted)} adapters; the limit for one call is {MAX_ADAPTERS}"
            raise InvalidRequest("lora_request", reason)
        earlier = [key for key in self._specs if key not in wanted]
        for key in earlier[: max(0, len(earlier) + len(wanted) - self._most_kept)]:
            store.drop(self._specs.pop(key).digest)
        changed = {_key(each) for each in requests if each and each.load_inplace}
        for key in wanted:
            spec = old = self._specs.get(key)
            if spec is None or key in changed:
                spec = _read(store, key)
                if old:
                    store.drop(old.digest)
            self._specs.pop(key, None)
            self._specs[key] = spec
        return [self._specs[key] if key else None for key in keys]


def _key(request: object) -> _Key:
    if not isinstance(request, LoRARequest):
        reason = f"must be octavo.LoRARequest(name, id, path), not {type(request).__name__}"
        raise InvalidRequest("lora_request", reason)
    path = fspath(given) if isinstance(given := request.lora_path, PathLike) else given
    if not (isinstance(path, str) and path and path.isprintable()):
        raise InvalidRequest("lora_request", "its lora_path must name a folder or a repository")
    return str(request.lora_name), request.lora_int_id, path


def _read(store: AdapterStore, key: _Key) -> AdapterSpec:
    name, _, path = key
    if (reply := store.read(path, trusted=True)).spec is None:
        raise InvalidRequest("lora_request", f"{name}: {as_keywords(reply.error)}")
    return replace(reply.spec, name=name)
