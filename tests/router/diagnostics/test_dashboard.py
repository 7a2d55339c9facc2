"""The live page in headless Chromium, while fake workers are under load."""

import re
from threading import Event, Thread

import httpx2
import pytest
from playwright.sync_api import expect, sync_playwright

from octavo import Client, SamplingParams
from tests.support.fake_engine import script
from tests.support.programs import find_program
from tests.support.services import Cluster

KEY, OTHER_KEY = "first-key", "second-key"
SECRET = "a prompt of somebody else"
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def router():
    stop = Event()

    def keep_busy(address):
        with Client(address, api_key=OTHER_KEY) as client:
            while not stop.is_set():
                client.generate(SECRET * 8, SamplingParams(max_tokens=20), request_id=SECRET)

    with Cluster() as cluster:
        scheduler = cluster.scheduler(plan_window=8)
        router = cluster.router(scheduler, api_key=[KEY, OTHER_KEY])
        cluster.fake_worker(scheduler, replicas=2, step_seconds=0.02, max_num_seqs=2, num_blocks=64)
        cluster.ready()
        clients = [Thread(target=keep_busy, args=(router.grpc_address,)) for _ in range(10)]
        for client in clients:
            client.start()
        yield router
        stop.set()
        for client in clients:
            client.join()


@pytest.fixture
def page(router):
    """The page, which must raise no error and ask nothing of any other origin."""
    errors, urls = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_program("chromium"))
        page = browser.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(f"{router.http_url}/dashboard")
        yield page
        browser.close()
    assert errors == []
    assert [url for url in urls if not url.startswith(router.http_url + "/")] == []


def sign_in(page, key):
    page.get_by_label("This server needs an API key").fill(key)
    page.get_by_role("button", name="Show").click()


def test_the_page_needs_the_key_shows_the_load_and_stores_nothing(page):
    expect(page.get_by_role("status")).to_have_text("Key needed")
    sign_in(page, "not-a-key")
    expect(page.get_by_role("status")).to_have_text("Wrong key")
    expect(page.locator("main")).to_be_hidden()

    sign_in(page, KEY)
    expect(page.locator("#replicas tr")).to_have_count(2)
    expect(page.locator("#throughput-now")).to_have_text(re.compile("^[1-9]"))
    expect(page.locator("#gap-now")).to_have_text(re.compile(r"\d m?s"))
    expect(page.locator("#replicas .waiting").first).to_have_text(re.compile("^[1-9]"))
    expect(page.locator("#replicas .pool").first).to_contain_text(re.compile(r"[1-9]\d?% in use"))
    expect(page.locator("#findings")).to_contain_text("--max-num-seqs")
    inked = """() => [...document.querySelectorAll("main canvas")].map(c =>
        c.getContext("2d").getImageData(0, 0, c.width, c.height).data.some(Boolean))"""
    assert page.evaluate(inked) == [True] * 5

    stored = "JSON.stringify([sessionStorage, localStorage, document.cookie, location.href])"
    assert KEY not in page.evaluate(stored)
    page.reload()
    expect(page.get_by_role("status")).to_have_text("Key needed")


def test_a_prompt_gets_its_receipt_and_the_answer_is_only_text(page):
    markup = '<img src="x" onerror="window.ran = 1"><b>bold</b>'
    sign_in(page, KEY)
    page.get_by_label("Try a prompt").fill(script(markup))
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#receipt")).to_contain_text(re.compile("Replicafake-.*Seed[0-9]+"))
    expect(page.locator("#answer")).to_have_text(markup)
    expect(page.locator("#answer *")).to_have_count(0)


@pytest.mark.parametrize("path", ["/dashboard/state", "/doctor", "/trace"])
def test_the_data_needs_a_key_and_holds_nothing_of_a_prompt(router, path):
    assert httpx2.get(router.http_url + path).status_code == 401
    reply = httpx2.get(router.http_url + path, headers={"Authorization": f"Bearer {KEY}"})
    assert reply.status_code == 200
    assert "somebody" not in reply.text
