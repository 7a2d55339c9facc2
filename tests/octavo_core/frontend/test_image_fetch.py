"""Remote images, from two loopback servers of the test's own: one allowed, and one that is not."""

import asyncio
import gzip
import logging
import socket
import ssl
import tracemalloc

import pytest

from octavo_core.api import limits
from octavo_core.errors import InvalidRequest, Overloaded
from octavo_core.frontend import image_fetch
from octavo_core.frontend.image_fetch import ImageFetcher, fetch_blocking
from octavo_core.frontend.image_sources import ImageSource
from tests.router.scripted import until
from tests.support.certificates import write_certificate
from tests.support.image_host import ImageHost

ALLOWED, SECRET = ["127.0.0.1"], "s3cret"


@pytest.fixture
def host():
    with ImageHost() as server:
        yield server


@pytest.fixture
def other():
    with ImageHost("127.0.0.2") as server:
        yield server
    assert server.connections == 0


def sources(*given):
    return [
        ImageSource(f"part[{i}]", **{"url" if isinstance(each, str) else "data": each})
        for i, each in enumerate(given)
    ]


async def fetch(*given, domains=ALLOWED, **options):
    return [each.data for each in await ImageFetcher(domains).fetch(sources(*given), **options)]


async def refusal(*given, **options):
    with pytest.raises(InvalidRequest) as caught:
        await fetch(*given, **options)
    return str(caught.value)


async def test_each_url_is_fetched_once_and_its_bytes_are_counted_as_they_unfold(host):
    one, two = host.offer(b"one"), host.offer(gzip.compress(b"two" * 99), content_encoding="gzip")
    counted = []
    files = await fetch(one, b"own", two, one, count=counted.append)
    assert files == [b"one", b"own", b"two" * 99, b"one"]
    assert (len(host.requests), sum(counted)) == (2, 300)


async def test_by_default_no_host_is_allowed(host):
    reason = await refusal(host.offer(b"image"), domains=())
    assert reason.startswith(f"part[0]: is a URL on {host.address}, which is not among --allowed-m")
    assert host.connections == 0


async def test_one_refused_url_means_that_none_of_the_prompts_is_fetched(host, other):
    assert (await refusal(host.offer(b"1"), other.offer(b"2"))).startswith("part[1]: is a URL on")
    assert host.connections == 0


@pytest.mark.parametrize(
    "target",
    [
        "http://{other}/0",
        "//{other}/0",
        "HTTP://{other}/0",
        "http://{host}@{other}/0",
        "http://{host}\\@{other}/0",
        "http://{other}#@{host}/0",
        "http://{other}?{host}/0",
        "ftp://{host}/0",
        "file://{file}",
        "http://{other}:no-port/0",
    ],
)
async def test_a_host_that_is_not_allowed_is_reached_by_no_spelling_and_no_redirect(
    host, other, target, tmp_path
):
    (file := tmp_path / "image.png").write_bytes(b"image")
    other.offer(b"image")
    target = target.format(host=host.address, other=other.address, file=file)
    assert (await refusal(target)).startswith("part[0]: is a URL")
    hop = host.offer(status=302, location=host.offer(status=307, location=target))
    assert (await refusal(hop)).startswith("part[0]: redirects to a URL")
    assert host.connections == 2


async def test_a_domain_with_a_port_allows_only_that_port(host):
    with ImageHost() as neighbour:
        assert await fetch(host.offer(b"image"), domains=[host.address]) == [b"image"]
        assert "is not among" in await refusal(neighbour.offer(b"image"), domains=[host.address])
    assert neighbour.connections == 0


async def test_a_domain_that_is_no_host_allows_nothing_and_says_so(host, caplog):
    domains = ["*", f"http://{host.address}"]
    assert "is not among" in await refusal(host.offer(b"image"), domains=domains)
    assert caplog.text.count("allows nothing") == 2


async def test_redirects_are_followed_up_to_their_limit(host):
    url = host.offer(b"image")
    for _ in range(limits.MAX_REDIRECTS):
        url = host.offer(status=301, location=url.rpartition("/")[2])
    assert await fetch(url) == [b"image"]
    assert await refusal(host.offer(status=302, location=url)) == (
        "part[0]: redirects more than 5 times"
    )


async def test_no_cookie_credential_or_proxy_is_used(host, other, monkeypatch, tmp_path):
    (netrc := tmp_path / "netrc").write_text(f"default login me password {SECRET}\n")
    monkeypatch.setenv("NETRC", str(netrc))
    monkeypatch.setenv("http_proxy", f"http://{other.address}")
    monkeypatch.setenv("no_proxy", "")
    url = host.offer(status=302, location=host.offer(b"image"), set_cookie="session=1")
    assert await fetch(url) == [b"image"]
    assert [set(headers) for _, headers in host.requests] == [{"host", "accept", "user-agent"}] * 2
    assert "credentials" in await refusal(url.replace("//", f"//me:{SECRET}@"))
    assert host.connections == 2


async def test_errors_and_logs_name_the_field_and_the_host_but_no_secret(host, other, caplog):
    caplog.set_level(logging.INFO)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        cases = {
            host.offer(status=404): f"{host.address} answered 404",
            host.offer(): "is an image of no bytes",
            host.offer(b"cut", content_length="9"): "could not be fetched",
            host.offer(b"plain", content_encoding="gzip"): "could not be fetched",
            host.offer(b"image", content_encoding="gzip, gzip"): "more than once",
            host.offer(status=302, location=f"{other.offer()}?{SECRET}"): other.address,
            f"http://127.0.0.1:{closed.getsockname()[1]}/": "(ConnectError)",
        }
        for url, expected in cases.items():
            reason = await refusal(b"own", f"{url}?token={SECRET}")
            assert reason.startswith("part[1]: ") and expected in reason
            assert SECRET not in reason + caplog.text


async def test_https_needs_a_certificate_that_is_trusted(tmp_path, monkeypatch):
    certificate = write_certificate(tmp_path)
    with ImageHost(certificate=certificate) as secure:
        assert "could not be fetched" in await refusal(url := secure.offer(b"image"))
        assert not secure.requests
        trusting = ssl.create_default_context(cafile=certificate[0])
        monkeypatch.setattr(image_fetch, "_tls_context", lambda: trusting)
        assert await fetch(url) == [b"image"]


async def test_a_file_is_given_up_as_it_passes_a_limit_on_bytes(host, monkeypatch):
    monkeypatch.setattr(limits, "MAX_IMAGE_BYTES", 1000)
    monkeypatch.setattr(limits, "MAX_PROMPT_IMAGE_BYTES", 2500)
    assert await fetch(full := host.offer(bytes(1000))) == [bytes(1000)]
    assert "limit of 1000 bytes" in await refusal(host.offer(bytes(1001), stalls=True))
    endless = host.offer(bytes(501), stalls=True)
    assert "limit of 2500 bytes" in await refusal(bytes(1000), bytes(1000), endless)
    assert (await refusal(full, full, full)).startswith("part[2]: brings the prompt's images")


async def test_a_small_file_that_unfolds_into_a_gigabyte_costs_only_the_limit(host):
    url = host.offer(gzip.compress(bytes(4 << 20)) * 256, content_encoding="gzip")
    tracemalloc.start()
    reason = await refusal(url)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert f"limit of {limits.MAX_IMAGE_BYTES} bytes" in reason
    assert peak < 2 * limits.MAX_IMAGE_BYTES


async def test_the_time_limit_is_on_the_whole_and_not_on_each_read(host, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FETCH_SECONDS", 0.1)
    reason = await refusal(host.offer(b"the start", stalls=True))
    assert reason == f"part[0]: did not arrive from {host.address} within 0.1 s"


async def test_a_key_whose_fetches_stall_has_only_its_share_and_holds_up_no_other(
    host, monkeypatch
):
    monkeypatch.setattr(image_fetch, "FETCHES_OF_A_KEY", 2)
    fetcher, slow = ImageFetcher(ALLOWED), [host.offer(b"slow", stalls=True) for _ in range(3)]
    stalled = asyncio.create_task(fetcher.fetch(sources(*slow), "greedy"))
    await until(lambda: len(host.requests) >= 2)
    [quick] = await fetcher.fetch(sources(host.offer(b"quick")), "other")
    assert (quick.data, len(host.requests)) == (b"quick", 3)
    monkeypatch.setattr(limits, "MAX_FETCH_SECONDS", 0.01)
    with pytest.raises(Overloaded, match="had no turn"):
        await fetcher.fetch(sources(slow[0]), "greedy")
    host.released.set()
    assert [each.data for each in await stalled] == [b"slow"] * 3


async def test_the_blocking_form_works_inside_a_running_loop(host):
    [fetched] = fetch_blocking(sources(host.offer(b"image")), ALLOWED)
    assert fetched == ImageSource("part[0]", b"image")
