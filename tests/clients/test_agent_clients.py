"""Today's agent clients, given only the URL. agent_apps.py holds what each of them does."""

import json
from pathlib import Path

import pytest

from tests.support.chat_families import WIDE_VOCAB_SIZE, family_bundle
from tests.support.fake_engine import MODEL, script
from tests.support.services import Cluster

pytestmark = pytest.mark.slow

APPS = [
    *("openai", "anthropic", "agents", "dspy", "pydantic-ai", "pydantic-ai-anthropic"),
    *("litellm", "litellm-responses", "litellm-anthropic"),
]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'


@pytest.fixture
def run_app(run_client):
    def run(app, **task):
        program = Path(__file__).with_name("agent_apps.py")
        return json.loads(run_client("python", program, app, json.dumps(task)).splitlines()[-1])

    return run


@pytest.fixture(scope="module")
def real_server():
    """Under a short name: to the Agents SDK, what comes before a slash names a provider."""
    with Cluster() as cluster:
        yield cluster.serve(MODEL, served_model_name="smol").ready()


@pytest.fixture(scope="module")
def scripted_router():
    """Over a fake that reasons and calls tools when it is told to, as a larger model would."""
    with Cluster() as cluster:
        scheduler = cluster.scheduler()
        bundle = family_bundle("qwen")
        cluster.fake_worker(scheduler, bundle, vocab_size=WIDE_VOCAB_SIZE, step_seconds=0.01)
        yield cluster.router(scheduler).ready()


@pytest.mark.parametrize("app", APPS)
def test_client_chats_streams_and_uses_a_tool_with_a_real_model(real_server, run_app, app):
    seen = run_app(
        app,
        url=real_server.http_url,
        model="smol",
        guided=True,
        question="What is the capital of France?",
        errand="How warm is it in Oslo?",
        result="It is 17 degrees in Oslo.",
    )
    print(seen)
    assert "Paris" in seen["reply"]
    assert "".join(seen["pieces"]) == seen["reply"] and len(seen["pieces"]) > 1
    assert seen["cities"] == ["Oslo"]
    assert "17" in seen["answer"]


@pytest.mark.parametrize("app", APPS)
def test_client_with_no_settings_follows_reasoning_and_calls(scripted_router, run_app, app):
    seen = run_app(
        app,
        url=scripted_router.http_url,
        model="fake",
        guided=False,
        question=script("<think>\nEasy.\n</think>\n\nC'est Paris 😀, of course."),
        errand=script(f"<think>\nI need the tool.\n</think>\n\nOne moment.\n{CALL}"),
        result=script("<think>\nSo.\n</think>\n\nIt is 17 degrees."),
    )
    assert "".join(seen["pieces"]) == seen["reply"] == "C'est Paris 😀, of course."
    assert (seen["cities"], seen["answer"]) == (["Oslo"], "It is 17 degrees.")
