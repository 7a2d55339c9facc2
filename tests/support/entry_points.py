"""Every way into Octavo over one model, in one process, with a record of what each asks to run.

The router, its two servers, the clients and `LLM` are real. The scheduler and the engine are fakes
that say what a prompt's `script` tells them to, a token at a time.
"""

import asyncio
import base64
import contextlib
import re
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import httpx2

from octavo import LLM, AsyncClient, Client
from octavo_core.protocol.request import End
from tests.router.scripted import PATIENCE, ScriptedScheduler, http_port, running_router
from tests.support.chat_families import WIDE_VOCAB_SIZE, family_bundle
from tests.support.fake_engine import EOS, FakeEngine, fake_spec


class _RecordingEngine(FakeEngine):
    def __init__(self, spec, bundle, ran):
        super().__init__(spec, bundle)
        self._ran = ran

    def launch(self, plan):
        for each in plan.new_requests:
            grammar = self.matchers.by_id[each.matcher].grammar if each.matcher else ""
            self._ran.append((each.token_ids.tolist(), replace(each.sampling, grammar=grammar)))
        return super().launch(plan)


async def _answer(scheduler, tokenizer, ran):
    while True:
        _, requests = await scheduler.submissions.get()
        ran += [(each.prompt.tolist(), each.sampling) for each in requests]
        found = re.findall(r"<<say:([\w+/=]*)>>", tokenizer.decode(ran[-1][0]))
        text = base64.b64decode(found[-1]).decode() if found else ""
        for request in requests:
            tokens = [*tokenizer.encode(text, False), EOS]
            if EOS not in request.sampling.stop_ids:
                tokens += [EOS] * request.sampling.max_tokens
            for at, token in enumerate(tokens):
                scheduler.send(request, [token], at=at)
                await asyncio.sleep(0.001)
            scheduler.send(request, at=len(tokens), end=End.STOP)


@contextlib.asynccontextmanager
async def entry_points(family, **flags):
    """`ran` gains the prompt's ids and the `Sampling` of each request, whichever way it came."""
    bundle, ran = family_bundle(family), []
    spec = fake_spec(bundle=bundle, vocab_size=WIDE_VOCAB_SIZE)
    async with contextlib.AsyncExitStack() as stack:
        scheduler = await stack.enter_async_context(ScriptedScheduler(spec, bundle=bundle))
        router = await stack.enter_async_context(running_router(scheduler, **flags))
        _, tokenizer = await router.dispatcher.resolve("")
        stack.callback(asyncio.create_task(_answer(scheduler, tokenizer, ran)).cancel)

        port = await stack.enter_async_context(http_port(router))
        url, address = f"http://127.0.0.1:{port}", f"127.0.0.1:{router.port}"
        http = httpx2.AsyncClient(base_url=url, timeout=PATIENCE, trust_env=False)
        with patch("octavo.llm._start_engine", lambda *_: _RecordingEngine(spec, bundle, ran)):
            llm = LLM("fake", **flags)
        yield SimpleNamespace(
            ran=ran,
            model_spec=spec.model,
            tokenizer=tokenizer,
            url=url,
            http=await stack.enter_async_context(http),
            stub=router.stub,
            client=stack.enter_context(Client(address, timeout=PATIENCE)),
            async_client=await stack.enter_async_context(AsyncClient(address, timeout=PATIENCE)),
            llm=stack.enter_context(llm),
        )
