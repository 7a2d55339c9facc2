import asyncio
import contextlib

import pytest

from octavo_core.settings.service import DialSettings, ServiceSettings
from octavo_core.structured import grammar
from router.routing.fleet import Fleet
from tests.router.scripted import ScriptedScheduler, spec, until
from tests.support.fake_engine import smollm_bundle


@pytest.mark.parametrize("warms_up", [False, True])
async def test_a_shared_router_is_ready_for_grammars_before_it_serves(monkeypatch, warms_up):
    built, bundle = [], smollm_bundle()
    async with ScriptedScheduler(spec("r", bundle=bundle), bundle=bundle) as scheduler:
        dial = DialSettings(scheduler_address=(scheduler.address,))
        fleet = Fleet(ServiceSettings(), dial, 0, warms_up_grammars=warms_up)
        monkeypatch.setattr(grammar, "_grammar_tokenizer", lambda *_: built.append(fleet.serving()))
        following = asyncio.create_task(fleet.run())
        await until(fleet.serving)
        following.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await following
    assert built == [[]] * warms_up
