"""The pages in headless Chromium, over fake workers. test_outages.py has the page in an outage."""

import base64
import io
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from PIL import Image
from playwright.sync_api import expect

from octavo.cli.diagnostics import fetch
from octavo_core.errors import Unauthenticated
from tests.support.fake_engine import script
from tests.support.fake_images import BROKEN, BROKEN_ERROR, LENGTH
from tests.support.services import Cluster

KEY, OTHER_KEY, ACCENTED_KEY, USER_KEY = "first-key", "second-key", "clé-“x”", "a-users-key"
SECRET = "a prompt of somebody else"
MARKUP = '<img src="x" onerror="window.ran = 1"><b>bold</b>'
MODEL = "<i>fake</i>/with-a-name-as-long-as-any-Instruct-2507"
CONTEXT = 256
OUTSIDE = """() => [...document.querySelectorAll("body *")].filter(node => {
    const box = node.getBoundingClientRect();
    return box.width && (box.left < 0 || box.right > document.documentElement.clientWidth);
}).map(node => node.outerHTML.slice(0, 80))"""


@pytest.fixture(scope="module")
def router():
    with Cluster() as cluster:
        keys = cluster.folder / "keys.yaml"
        keys.write_text(f"keys:\n  - {{name: user, key: {USER_KEY}}}\n")
        scheduler = cluster.scheduler(plan_window=8)
        router = cluster.router(
            scheduler, api_key=[KEY, OTHER_KEY, ACCENTED_KEY], api_keys_file=keys
        )
        limits = {"max_num_seqs": 2, "num_blocks": 64, "max_model_len": CONTEXT, "host_blocks": 256}
        cluster.fake_worker(
            scheduler, name=MODEL, replicas=2, step_seconds=0.01, images=True, **limits
        )
        cluster.ready()
        yield router


@pytest.fixture
def load(router, keep_calling):
    keep_calling(router, 10, SECRET * 8, api_key=OTHER_KEY, request_id=SECRET)


@pytest.fixture
def page(router, open_page):
    return sign_in(open_page(router), KEY)


def sign_in(page, key):
    page.get_by_label("This server needs an API key").fill(key)
    page.get_by_role("button", name="Show").click()
    return page


def state_of(router):
    return httpx2.get(f"{router.http_url}/dashboard/state", headers={"x-api-key": KEY}).json()


def try_prompt(page, prompt, length=128, mode="text"):
    page.get_by_label("Try a prompt").fill(prompt)
    page.get_by_label("Kind of prompt").select_option(mode)
    page.get_by_label("Most tokens").fill(str(length))
    return page.get_by_role("button", name="Send")


def wait_for_polls(page, number):
    for _ in range(number + 1):  # the last has been drawn by the time that another is answered
        page.wait_for_event("response", lambda reply: reply.url.endswith("/state"))


def small_fleet(cluster, **worker):
    scheduler = cluster.scheduler(plan_window=8)
    router = cluster.router(scheduler)
    cluster.fake_worker(scheduler, b"", no_check_kv=True, max_plan_wait=0.0, **worker)
    cluster.ready()
    return router


def test_the_address_leads_to_the_dashboard_and_docs_needs_no_other_host(router, open_page):
    page = open_page(router, "/")
    assert page.url == f"{router.http_url}/dashboard"
    page.get_by_role("link", name="API docs").click()
    page.get_by_text("/v1/chat/completions").first.click()
    page.get_by_role("tab", name="Schema").first.click()
    page.get_by_role("button", name="Expand all").first.click()
    expect(page.locator(".opblock.is-open")).to_contain_text("The conversation so far")
    page.get_by_role("link", name="Dashboard").click()
    expect(page.get_by_role("status")).to_have_text("Key needed")


def test_each_wrong_key_is_answered_by_the_field_and_none_is_stored(router, open_page):
    page = open_page(router)
    status, error = page.get_by_role("status"), page.locator("#sign-in").get_by_role("alert")
    expect(status).to_have_text("Key needed")
    sign_in(page, "not-a-key")
    expect(error).to_have_text("The server does not know that key.")
    expect(status).to_have_text("Wrong key")
    sign_in(page, f"“{KEY}”")
    expect(error).to_contain_text("(try 2). Are the quotation marks part of it?")
    sign_in(page, USER_KEY)
    expect(error).to_contain_text("That key is valid, but this page needs an admin's.")
    expect(page.locator("main")).to_be_hidden()

    sign_in(page, f" {ACCENTED_KEY} ")
    expect(page.locator("#replicas tr")).to_have_count(2)
    stored = "JSON.stringify([sessionStorage, localStorage, document.cookie, location.href])"
    assert "clé" not in page.evaluate(stored)
    page.reload()
    expect(status).to_have_text("Key needed")


def test_the_doctor_command_takes_the_same_keys_and_never_prints_one(router):
    assert "findings" in json.loads(fetch(router.http_url, "/doctor", {}, f"{ACCENTED_KEY}\r\n"))
    with pytest.raises(Unauthenticated, match="admin right"):
        fetch(router.http_url, "/doctor", {}, USER_KEY)
    with pytest.raises(Unauthenticated, match=r"^The --api-key has a control character\.$"):
        fetch(router.http_url, "/doctor", {}, f"{KEY}\n{OTHER_KEY}")


def test_under_load_it_shows_figures_and_advice_that_can_be_copied(router, page, load):
    expect(page.locator("#throughput-now")).to_have_text(re.compile("^[1-9]"))
    expect(page.locator("#gap-now")).to_have_text(re.compile(r"\d m?s"))
    expect(page.locator("#replicas .waiting").first).to_have_text(re.compile("^[1-9]"))
    expect(page.locator("#replicas .pool").first).to_contain_text(re.compile(r"[1-9]\d?% in use"))
    card = page.locator("[data-code=sequence_cap]")
    expect(card.locator(".replicas")).to_contain_text(page.locator(".id").first.inner_text())
    inked = """() => [...document.querySelectorAll("main canvas")].map(c =>
        c.getContext("2d").getImageData(0, 0, c.width, c.height).data.some(Boolean))"""
    assert page.evaluate(inked) == [True] * 6

    card.locator("code").select_text()
    wait_for_polls(page, 2)
    assert re.fullmatch(r"--max-num-seqs \d+", page.evaluate("String(getSelection())"))

    for path in ("/dashboard/state", "/doctor", "/trace"):
        assert httpx2.get(router.http_url + path).status_code == 401
        reply = httpx2.get(router.http_url + path, headers={"Authorization": f"Bearer {KEY}"})
        assert reply.status_code == 200
        assert "somebody" not in reply.text


def test_shares_add_up_and_a_status_is_announced_once(router, page):
    """The router's reply is changed on its way, since no real pool stays at 12.5% and 87.5%."""
    state = state_of(router)
    state["replicas"][0] |= {"blocks": 8, "free_blocks": 7, "cached_blocks": 7}
    page.route("**/state", lambda route: route.fulfill(json=state))
    expect(page.locator(".pool span").first).to_have_text("13% in use, 87% cached, of 8 blocks")
    page.evaluate("""() => { window.changes = 0; new MutationObserver(() => window.changes++)
        .observe(document.getElementById("status"), {childList: true, characterData: true}) }""")
    wait_for_polls(page, 1)
    assert page.evaluate("window.changes") == 0


def test_the_sources_of_tokens_the_tiers_and_a_role_are_shown(router, page):
    """As above. test_outages.py has the page over a fleet that really splits and restores."""
    expect(page.locator(".tiers").first).to_have_text(re.compile(r"Host memory: [\d.]+% of 70 KiB"))
    expect(page.locator(".role").first).to_be_empty()
    state = state_of(router)
    disk = {"name": "disk", "used": 0.25, "bytes": 16 * 2**30}
    state["replicas"][0] |= {"role": "decode", "tiers": [disk], "loading": 2}
    state["sources"] = {"computed": 1000, "host": 2500, "peer": 1500}
    page.route("**/state", lambda route: route.fulfill(json=state))
    shares = ["0", "2,500 (50%)", "0", "1,500 (30%)", "1,000 (20%)"]
    expect(page.locator("#sources b")).to_have_text(shares)
    bar, host = (page.locator(f"#sources .bar{part}").bounding_box() for part in ("", " .host"))
    assert host["width"] == pytest.approx(bar["width"] / 2, abs=1)
    expect(page.locator(".role").first).to_have_text("decode")
    tiers = "Disk: 25% of 16 GiB Loading KV for 2 of the waiting"
    expect(page.locator(".tiers").first).to_have_text(tiers)


def test_a_double_click_sends_once_and_answers_and_names_are_only_text(page):
    sent = []
    page.on("request", lambda request: "completions" in request.url and sent.append(request))
    try_prompt(page, script(MARKUP), mode="chat").dblclick()
    expect(page.locator("#receipt")).to_contain_text(re.compile("stopReplicafake-.*Seed[0-9]+"))
    expect(page.locator("#receipt")).not_to_contain_text(re.compile("undefined|NaN"))
    expect(page.locator("#answer")).to_have_text(MARKUP)
    expect(page.locator("#models")).to_have_text(f"{MODEL} · 2 replicas")
    expect(page.locator("#answer *, #models *, .model *, #findings i")).to_have_count(0)
    assert len(sent) == 1


def test_a_prompt_runs_in_what_is_left_of_the_context_and_says_why_it_ended(page):
    receipt = page.locator("#receipt")
    try_prompt(page, " the" * 212).click()
    expect(receipt).to_contain_text("Finish reasonlength (the context is full)")
    expect(receipt).to_contain_text(re.compile(r"Prompt tokens212 .*Output tokens44P"))
    try_prompt(page, " the" * 212, length=5).click()
    expect(receipt).to_contain_text(re.compile("Finish reasonlengthReplica.*Output tokens5P"))
    try_prompt(page, " the" * CONTEXT).click()
    expect(page.locator("#outcome")).to_contain_text(str(CONTEXT))


@pytest.mark.parametrize("width", [360, pytest.param(390, marks=pytest.mark.slow)])
def test_on_a_phone_all_is_in_reach_and_the_view_follows_the_answer(router, open_page, width):
    page = open_page(router, width=width)
    expect(page.locator("#sign-in")).to_be_visible()
    assert page.evaluate(OUTSIDE) == []
    assert page.locator("#key").bounding_box()["width"] >= 150
    try_prompt(sign_in(page, KEY), script("word\n" * 20)).click()
    expect(page.locator("#receipt")).to_contain_text("Seed")
    assert page.evaluate(OUTSIDE) == []
    hidden, below, bottom = page.locator("#answer").evaluate(
        """a => [a.scrollTop, a.scrollHeight - a.scrollTop - a.clientHeight,
        a.getBoundingClientRect().bottom]"""
    )
    assert hidden > 0 and below < 4 and 0 < bottom <= 741


def png(width):
    Image.new("RGB", (width, 30), "red").save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def give_file(page, how, data, name="photo.png", kind="image/png"):
    if how == "pick":
        with page.expect_file_chooser() as chooser:
            page.get_by_role("button", name="Add an image").click()
        return chooser.value.set_files({"name": name, "mimeType": kind, "buffer": data})
    return page.get_by_label("Try a prompt").evaluate(
        """(box, [how, bytes, name, type]) => {
            const data = new DataTransfer(), options = { bubbles: true, cancelable: true };
            data.items.add(new File([new Uint8Array(bytes)], name, { type }));
            box.dispatchEvent(how === "drop"
                ? new DragEvent(how, { ...options, dataTransfer: data })
                : new ClipboardEvent(how, { ...options, clipboardData: data }));
        }""",
        [how, list(data), name, kind],
    )


def sent_content(page, prompt=""):
    with page.expect_request("**/chat/completions") as sent:
        try_prompt(page, prompt, length=2, mode="chat").click()
    expect(page.locator("#receipt")).to_contain_text("Seed")
    return sent.value.post_data_json["messages"][0]["content"]


def test_an_image_is_picked_pasted_or_dropped_shown_sent_and_removed(router, open_page):
    page, name = sign_in(open_page(router, width=360), KEY), MARKUP * 2 + ".png"
    for width, how in enumerate(("pick", "paste", "drop"), 900):
        give_file(page, how, png(width), name)
        expect(page.locator("#preview")).to_have_js_property("naturalWidth", width)
        [part] = sent_content(page)
        assert base64.b64decode(part["image_url"]["url"].partition(",")[2]) == png(width)
    assert int(re.search(r"Prompt tokens\s+(\d+)", page.inner_text("#receipt"))[1]) > LENGTH
    expect(page.locator("#image-name")).to_have_text(name)
    assert page.evaluate(OUTSIDE) == []
    page.get_by_role("button", name="Remove").click()
    expect(page.locator("#preview")).to_be_hidden()
    assert sent_content(page, "Hello") == "Hello"


def test_a_file_or_a_model_that_will_not_do_is_explained(router, page):
    outcome, adding = page.locator("#outcome"), page.get_by_role("button", name="Add an image")
    give_file(page, "pick", BROKEN)
    try_prompt(page, "What?", mode="chat").click()
    expect(outcome).to_have_text(f"photo.png {BROKEN_ERROR}")
    give_file(page, "drop", b"%PDF", "notes.pdf", "application/pdf")
    expect(outcome).to_have_text("notes.pdf is not an image.")
    page.get_by_label("Kind of prompt").select_option("text")
    expect(adding).to_be_hidden()
    page.get_by_label("Kind of prompt").select_option("chat")
    expect(adding).to_be_visible()

    state = state_of(router)
    page.route("**/state", lambda route: route.fulfill(json=state | {"image_models": []}))
    expect(adding).to_be_hidden()
    give_file(page, "paste", png(9))
    expect(outcome).to_have_text("This model takes no images.")
    assert sent_content(page, "Hello") == "Hello"


@pytest.mark.slow
def test_stop_works_with_an_empty_box_and_ends_the_request(cluster, open_page):
    scheduler = cluster.scheduler()
    router = cluster.router(scheduler)
    cluster.fake_worker(scheduler, step_seconds=0.1)
    page = open_page(router.ready())
    try_prompt(page, "Go on", length=8000).click()
    expect(page.locator("#replicas .running")).to_have_text("1")
    expect(page.locator("#answer")).not_to_be_empty()
    page.get_by_label("Try a prompt").fill("")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#outcome")).to_have_text("Stopped.")
    expect(page.locator("#replicas .running")).to_have_text("0")
    expect(page.locator("#answer")).not_to_be_empty()
    expect(page.locator("[data-code=failures], [data-code=rejected]")).to_have_count(0)


@pytest.mark.slow
def test_a_small_pool_is_named_even_when_the_device_is_full(cluster, open_page, send):
    router = small_fleet(cluster, num_blocks=24, step_seconds=0.002, token_seconds=0.002)
    with ThreadPoolExecutor(4) as pool:
        for first in range(4):
            prompts = [[10 + 3 * first + i] * 80 for i in range(3)]
            pool.submit(send, router, prompts * 2, 4 + 4 * first)
    page = open_page(router)
    expect(page.locator(".finding").first).to_contain_text("The KV pool is too small")
    expect(page.locator("[data-code=overload]")).to_have_count(0)


@pytest.mark.slow
def test_a_latency_line_breaks_where_nothing_was_measured(cluster, open_page, send):
    router = small_fleet(cluster, step_seconds=0.01)
    page, latest = open_page(router), "#first-token-now"
    send(router, [[1, 2]] * 8, 5)
    expect(page.locator(latest)).to_have_text(re.compile(r"\d"))
    expect(page.locator(latest)).to_have_text("\N{EN DASH}")
    time.sleep(3)
    send(router, [[1, 2]], 5)
    expect(page.locator(latest)).to_have_text(re.compile(r"\d"))
    # For each column of pixels, whether it has any of the line's blue.
    columns = """c => { const { data } = c.getContext("2d").getImageData(0, 0, c.width, c.height);
        const blue = Array(c.width).fill(" ");
        for (let i = 0; i < data.length; i += 4)
            if (data[i + 3] > 200 && data[i + 2] > data[i] + 80) blue[(i / 4) % c.width] = "#";
        return blue.join("") }"""
    for chart in ("#first-token", "#gap"):
        assert len(page.locator(chart).evaluate(columns).split()) == 2


@pytest.mark.slow
def test_the_all_clear_is_true_in_a_first_step(cluster, open_page):
    router = small_fleet(cluster, step_seconds=100.0, max_num_seqs=1)
    page = open_page(router)
    expect(page.locator("#summary")).to_contain_text("idle")
    body = {"prompt": [1, 2], "n": 12, "temperature": 1, "stream": True}
    with ThreadPoolExecutor() as pool:
        pool.submit(httpx2.post, f"{router.http_url}/v1/completions", json=body, timeout=200)
        try:
            expect(page.locator("#replicas .waiting")).to_have_text("11")
            told = page.locator("#summary, .evidence").all_inner_texts()
            assert "1 running and 11 waiting" in "".join(told) and "idle" not in "".join(told)
        finally:
            router.kill()


@pytest.mark.slow
def test_the_all_clear_is_true_after_a_short_queue(cluster, open_page, send):
    router = small_fleet(cluster, step_seconds=0.02, max_num_seqs=1)
    send(router, [[1, 2]], 3)
    page = open_page(router)
    expect(page.locator("#summary")).to_contain_text("Nothing held requests back")
    body = {"prompt": [1, 2], "n": 3, "temperature": 1, "max_tokens": 5}
    httpx2.post(f"{router.http_url}/v1/completions", json=body, timeout=60).raise_for_status()
    expect(page.locator("#summary")).to_contain_text(re.compile(r"Requests waited during 0\.\d+ s"))
    expect(page.get_by_role("status")).to_have_text("Healthy")
