import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from threading import Event, Thread

import pytest
from playwright.sync_api import expect, sync_playwright

from octavo import AsyncClient, Client, OctavoError, SamplingParams
from tests.support.programs import find_program
from tests.support.services import PATIENCE


@pytest.fixture
def send():
    """Sends token prompts, `at_once` at a time, and returns the results."""

    def send(router, prompts, max_tokens, *, at_once=1000, api_key=None, **options):
        async def run():
            params = SamplingParams(max_tokens=max_tokens, ignore_eos=True)
            turns = asyncio.Semaphore(at_once)
            async with AsyncClient(router.grpc_address, api_key=api_key) as client:

                async def one(prompt):
                    async with turns:
                        return await client.generate(prompt, params, **options)

                return await asyncio.gather(*map(one, prompts))

        with ThreadPoolExecutor(1) as thread:  # this one's event loop may be the browser's
            return thread.submit(asyncio.run, run()).result()

    return send


@pytest.fixture
def keep_calling():
    """`keep_calling(router, clients, prompt, ...)` calls over gRPC until the test ends.

    It returns a count of the outcomes so far: "ok", or an error's name.
    """
    stop, threads = Event(), []

    def keep_calling(router, clients, prompt, max_tokens=20, *, api_key=None, **options):
        outcomes, params = Counter(), SamplingParams(max_tokens=max_tokens, ignore_eos=True)

        def run():
            with Client(router.grpc_address, api_key=api_key) as client:
                while not stop.wait(0.05):
                    try:
                        client.generate(prompt, params, **options)
                        outcomes["ok"] += 1
                    except OctavoError as error:
                        outcomes[type(error).__name__] += 1

        for _ in range(clients):
            threads.append(Thread(target=run, daemon=True))
            threads[-1].start()
        return outcomes

    yield keep_calling
    stop.set()
    for thread in threads:
        thread.join(PATIENCE)


@pytest.fixture(scope="module")
def browser():
    """Not for longer than a module: while it lasts, this thread can run no other event loop."""
    expect.set_options(timeout=PATIENCE * 1000 / 2)
    with sync_playwright() as playwright:
        # No name resolves, as on a closed network.
        closed = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        chromium = playwright.chromium.launch(
            executable_path=find_program("chromium"), args=[closed]
        )
        yield chromium
        chromium.close()


@pytest.fixture
def open_page(browser):
    """Opens a router's page, which must raise no error and ask nothing of any other origin."""
    pages, faults = [], []

    def open_page(router, path="/", width=1280):
        def check_origin(request):
            if not request.url.startswith((router.http_url + "/", "data:")):
                faults.append(request.url)

        pages.append(page := browser.new_page(viewport={"width": width, "height": 740}))
        page.set_default_timeout(PATIENCE * 1000 / 2)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.on("request", check_origin)
        page.goto(router.http_url + path)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert faults == []
