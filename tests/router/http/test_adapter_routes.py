"""Who may change adapters, and what each API says of them. The replicas are scripted."""

import asyncio
import contextlib
from pathlib import Path

import httpx2
import pytest
from prometheus_client import generate_latest

from octavo import AsyncClient
from octavo.bench.grpc_target import GrpcTarget
from octavo.chat import _choose_model
from octavo_core.errors import InvalidRequest, PermissionDenied
from octavo_core.protocol.request import End
from router.http.app import build_app
from tests.router.scripted import running_router
from tests.router.scripted_adapters import AdapterScheduler, listed, load, with_slots
from tests.support.fake_engine import smollm_bundle
from tests.support.openai_api import user

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
BODY = {"lora_name": "team/sql", "lora_path": "/a"}
KEYS = "keys: [{name: ops, key: admin, admin: true}, {name: team, key: plain}]"


@contextlib.asynccontextmanager
async def served(bundle=b"", root_path="", **flags):
    scheduler = AdapterScheduler(with_slots("r0", bundle=bundle), bundle=bundle)
    async with scheduler, running_router(scheduler, **flags) as router:
        app = build_app(router.dispatcher, router.dispatcher.routing.settings)
        transport = httpx2.ASGITransport(app, root_path=root_path)
        async with httpx2.AsyncClient(transport=transport, base_url="http://router") as http:
            yield scheduler, router, http


async def test_only_an_admin_changes_adapters_or_sees_their_paths(tmp_path):
    (keys := tmp_path / "keys.yaml").write_text(KEYS)
    async with served(api_keys_file=str(keys), api_key=("flag",)) as (scheduler, router, http):

        async def post(path, key, **body):
            return await http.post(path, json=BODY | body, headers={"x-api-key": key})

        for path in (LOAD, UNLOAD):
            statuses = [(await post(path, key)).status_code for key in ("", "plain", "flag")]
            assert statuses == [401, 403, 403]
        async with AsyncClient(f"127.0.0.1:{router.port}", api_key="plain") as client:
            for call in (client.load_lora_adapter("x", "/a"), client.unload_lora_adapter("x")):
                with pytest.raises(PermissionDenied, match="Key team may not"):
                    await call
        assert not scheduler.reads

        assert (await post(LOAD, "admin")).text == (
            "Success: LoRA adapter 'team/sql' added successfully."
        )
        assert (await post(LOAD, "admin")).status_code == 400
        assert (await post(LOAD, "admin", lora_path="/none", load_inplace=True)).status_code == 404
        for key, root in (("admin", "/a"), ("plain", "team/sql")):
            cards = (await http.get("/v1/models", headers={"x-api-key": key})).json()["data"]
            shown = [(each["id"], each["parent"], each["root"]) for each in cards]
            assert shown == [("m", None, "m"), ("team/sql", "m", root)]
            one = await http.get("/v1/models/team/sql", headers={"x-api-key": key})
            assert one.json() == cards[1]
        statuses = [(await post(UNLOAD, "admin", lora_int_id=1)).status_code for _ in range(2)]
        assert statuses == [200, 404]


async def test_the_right_is_checked_however_a_path_comes_to_match_the_route(tmp_path):
    (keys := tmp_path / "keys.yaml").write_text(KEYS)
    async with served(root_path="/api", api_keys_file=str(keys)) as (_, _, http):
        for path in (LOAD, UNLOAD):
            response = await http.post("/api" + path, json=BODY, headers={"x-api-key": "plain"})
            assert response.status_code == 403
        assert (await http.get("/doctor%0A", headers={"x-api-key": "plain"})).status_code == 403


async def test_without_keys_anyone_but_a_web_page_may():
    async with served(allowed_origins=("*",)) as (_, router, http):
        from_a_page = await http.post(LOAD, json=BODY, headers={"origin": "http://router"})
        from_a_form = await http.post(LOAD, content='{"lora_name": "x", "lora_path": "/a"}')
        assert (from_a_page.status_code, from_a_form.status_code) == (403, 415)
        assert not listed(router)
        assert (await http.post(LOAD, json=BODY)).status_code == 200


async def test_the_grpc_client_and_the_commands_know_adapters_from_base_models():
    async with served() as (_, router, _), AsyncClient(f"127.0.0.1:{router.port}") as client:
        loaded = await client.load_lora_adapter("a-tune", Path("/a"))
        base, adapter = await client.models()
        assert adapter == loaded and (adapter.parent, base.parent) == ("m", "")
        assert [await _choose_model(client, name) for name in ("", "a-tune")] == [base, adapter]
        await (target := GrpcTarget(client.address)).open()
        await target.close()
        assert target.model == "m"
        with pytest.raises(InvalidRequest, match="load_inplace"):
            await client.load_lora_adapter("a-tune", "/b")
        replaced = await client.load_lora_adapter("a-tune", "/b", load_inplace=True)
        assert len({base.identity, loaded.identity, replaced.identity}) == 3
        await client.unload_lora_adapter("a-tune")
        assert await client.models() == [base]


async def test_the_prompts_of_one_request_never_get_different_weights():
    async with served() as (scheduler, router, http):
        await load(router, "x", "/a")
        body = {"model": "x", "prompt": [[1], [2]], "max_tokens": 1}
        posting = asyncio.create_task(http.post("/v1/completions", json=body))
        (_, [first]), (_, [second]) = [await scheduler.submission() for _ in range(2)]
        scheduler.send(first, [1000], end=End.LENGTH)
        await load(router, "x", "/b", inplace=True)
        scheduler.send(second, end=End.NO_ADAPTER)
        response = await posting
        assert response.status_code == 503 and "x was replaced" in response.text
        assert scheduler.submissions.empty()


async def test_every_api_answers_under_the_adapters_name_and_counts_it():
    chat = {"messages": user("Hi"), "max_tokens": 2}
    bodies = {
        "/v1/completions": {"prompt": "Hi", "max_tokens": 2},
        "/v1/chat/completions": chat,
        "/v1/messages": chat,
        "/v1/responses": {"input": "Hi", "max_output_tokens": 2},
    }
    async with served(smollm_bundle(), vllm_metric_names=True) as (scheduler, router, http):

        def metrics():
            return generate_latest(router.dispatcher.metrics.registry).decode()

        await load(router, name := 'a "tune" <b>', "/a")
        for path, body in bodies.items():
            posting = asyncio.create_task(http.post(path, json=body | {"model": name}))
            _, [request] = await scheduler.submission()
            assert request.adapter == "digest-a"
            assert r'waiting_lora_adapters="a \"tune\" <b>"' in metrics()
            scheduler.send(request, [1000, 1001], end=End.LENGTH)
            reply = (response := await posting).json()
            assert reply["model"] == reply.get("choices", [reply])[0]["receipt"]["adapter"] == name
            query = {"request_id": response.headers["x-request-id"]}
            assert f"for adapter {name} of m" in str(
                (await http.get("/explain", params=query)).json()
            )
        assert (await http.post("/tokenize", json={"model": name, "prompt": "Hi"})).json()["count"]
        assert router.metric("adapter_generation_tokens_total", "m") == 8
        assert router.metric("request_success_total", "m") == 4
        await http.post(UNLOAD, json={"lora_name": name})
        assert "tune" not in metrics()
