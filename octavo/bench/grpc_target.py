"""Octavo's Generate as a target."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import cast

from octavo.bench.target import Piece
from octavo.bench.workload import Prompt
from octavo.client import AsyncClient
from octavo_core.api.call import Chat, GenerateInput
from octavo_core.errors import ModelNotFound

CONNECT_SECONDS = 30.0


class GrpcTarget:
    def __init__(
        self, address: str, model: str | None = None, api_key: str | None = None, tls: bool = False
    ) -> None:
        self.address, self.model = address, model or ""
        self.vocab_size: int | None = None
        self._client = AsyncClient(address, api_key=api_key, tls=tls, timeout=CONNECT_SECONDS)

    async def open(self) -> None:
        models = await self._client.models()
        served = {each.name: each.vocab_size for each in models}
        bases = {each.name for each in models if not each.parent and each.task == "generate"}
        if not self.model and models and not bases:
            raise ModelNotFound(f"{self.address} serves no model that generates text.")
        if not self.model and len(bases) == 1:
            [self.model] = bases
        if self.model not in served:
            names = f"{', '.join(served)}; name one with --model" if served else "no model yet"
            raise ModelNotFound(f"{self.address} serves {names}.")
        self.vocab_size = served[self.model]

    async def stream(self, call: GenerateInput) -> AsyncGenerator[Piece, None]:
        prompt, params, salt = cast(Prompt, call.prompt), call.params, call.cache_salt
        if isinstance(prompt, Chat):
            deltas = self._client.chat_stream(
                prompt.messages,
                params,
                tools=prompt.tools,
                model=self.model,
                cache_salt=salt,
                timeout=None,
            )
        else:
            deltas = self._client.generate_stream(
                prompt, params, model=self.model, cache_salt=salt, timeout=None
            )
        generated = 0
        async with aclosing(deltas):
            async for delta in deltas:
                generated += len(delta.token_ids)
                yield Piece(bool(delta.token_ids), delta.text, delta.usage, generated)

    async def close(self) -> None:
        await self._client.close()
