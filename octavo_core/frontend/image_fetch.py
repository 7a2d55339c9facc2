"""Fetches a prompt's remote images, from the hosts of --allowed-media-domains and no others.

It uses httpx2's transport and not its client, so there are no cookies, no credentials, no proxy and
no log line with the URL. A URL may hold a secret, so an error names only its host.
"""

import asyncio
import logging
import ssl
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from functools import cache, partial

import httpx2

from octavo_core.api import limits
from octavo_core.errors import InvalidRequest, Overloaded
from octavo_core.frontend.image_sources import ImageSource, check_sizes
from octavo_core.runtime.in_order import map_in_order

logger = logging.getLogger(__name__)

FETCHES = 128  # at once
FETCHES_OF_A_KEY = 32
FETCHES_OF_A_PROMPT = 8

_DEFAULT_PORTS = {"http": 80, "https": 443}
_HEADERS = {"accept": "image/*, */*;q=0.1", "user-agent": "octavo"}


class ImageFetcher:
    """Each of `domains` is a host, on any port, or HOST:PORT."""

    def __init__(self, domains: Iterable[str]) -> None:
        self._allowed = set(filter(None, map(_host_and_port, domains)))
        self._tls = _tls_context() if self._allowed else True
        self._turns = asyncio.Semaphore(FETCHES)
        self._turns_of: defaultdict[str, asyncio.Semaphore] = defaultdict(
            partial(asyncio.Semaphore, FETCHES_OF_A_KEY)
        )

    async def fetch(
        self,
        sources: Sequence[ImageSource],
        tenant: str = "",
        count: Callable[[int], None] = lambda _: None,
    ) -> list[ImageSource]:
        """The same, each with its data. `count` is told of bytes as they arrive, and may raise."""
        fields = {each.url: each.field for each in reversed(sources) if each.url}
        remote = [each for each in sources if fields.get(each.url) == each.field]
        urls = [(each.field, self._checked(each.field, each.url)) for each in remote]
        if not urls:
            return list(sources)
        budget = _Budget(sum(len(each.data) for each in sources), count)
        async with httpx2.AsyncHTTPTransport(verify=self._tls) as transport:
            fetch_one = partial(self._fetch_in_turn, transport, tenant, budget)
            files = await map_in_order(lambda each: fetch_one(*each), urls, FETCHES_OF_A_PROMPT)
        found = {each.url: data for each, data in zip(remote, files, strict=True)}
        fetched = [ImageSource(each.field, found.get(each.url, each.data)) for each in sources]
        check_sizes((each.field, len(each.data)) for each in fetched)
        return fetched

    async def _fetch_in_turn(
        self,
        transport: httpx2.AsyncHTTPTransport,
        tenant: str,
        budget: "_Budget",
        field: str,
        url: httpx2.URL,
    ) -> bytes:
        within = f"within {limits.MAX_FETCH_SECONDS:g} s"
        late: Exception = Overloaded(f"{field} had no turn to be fetched {within}; try later.")
        try:
            async with asyncio.timeout_at(budget.deadline), self._turns_of[tenant], self._turns:
                late = InvalidRequest(field, f"did not arrive from {_host(url)} {within}")
                return await self._follow(transport, budget, field, url)
        except TimeoutError:
            raise late from None
        except (httpx2.HTTPError, ssl.SSLError) as error:  # whose text may quote the URL
            reason = f"could not be fetched from {_host(url)} ({type(error).__name__})"
            raise InvalidRequest(field, reason) from None

    async def _follow(
        self, transport: httpx2.AsyncHTTPTransport, budget: "_Budget", field: str, url: httpx2.URL
    ) -> bytes:
        for _ in range(limits.MAX_REDIRECTS + 1):
            request = httpx2.Request("GET", url, headers=_HEADERS)
            async with aclosing(await transport.handle_async_request(request)) as response:
                if response.has_redirect_location:
                    url = self._checked(field, response.headers["location"], base=url)
                elif response.status_code == httpx2.codes.OK:
                    return await _read(response, budget, field)
                else:
                    reason = f"could not be fetched: {_host(url)} answered {response.status_code}"
                    raise InvalidRequest(field, reason)
        raise InvalidRequest(field, f"redirects more than {limits.MAX_REDIRECTS} times")

    def _checked(self, field: str, text: str, base: httpx2.URL | None = None) -> httpx2.URL:
        """The very object that the transport connects by, so no two parsers can disagree."""
        verb = "is" if base is None else "redirects to"
        try:
            url = httpx2.URL(text) if base is None else base.join(text)
        except (httpx2.InvalidURL, ValueError):
            raise InvalidRequest(field, f"{verb} a URL that is not valid") from None
        port = _DEFAULT_PORTS.get(url.scheme) if url.port is None else url.port
        if url.scheme not in _DEFAULT_PORTS or not url.raw_host or port not in range(1, 1 << 16):
            raise InvalidRequest(field, f"{verb} a URL that is not a valid http or https one")
        if url.userinfo:
            raise InvalidRequest(field, f"{verb} a URL with credentials, which are never sent")
        if not self._allowed & {(url.raw_host, None), (url.raw_host, port)}:
            reason = f"{verb} a URL on {_host(url)}, which is not among --allowed-media-domains"
            raise InvalidRequest(field, f"{reason}; send the image as a data URL")
        return url


def fetch_blocking(sources: Sequence[ImageSource], domains: Iterable[str]) -> list[ImageSource]:
    """In a thread of its own, since the caller's may have an event loop, as a notebook's has."""
    if not any(each.url for each in sources):
        return list(sources)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, ImageFetcher(domains).fetch(sources)).result()


class _Budget:
    """The time and the bytes that all of one prompt's fetches share."""

    def __init__(self, size: int, count: Callable[[int], None]) -> None:
        self.deadline = asyncio.get_running_loop().time() + limits.MAX_FETCH_SECONDS
        self._size, self._count = size, count

    def spend(self, field: str, size: int) -> None:
        self._size += size
        if self._size > (most := limits.MAX_PROMPT_IMAGE_BYTES):
            raise InvalidRequest(field, f"takes the prompt's images past the limit of {most} bytes")
        self._count(size)


async def _read(response: httpx2.Response, budget: _Budget, field: str) -> bytes:
    """httpx2 decompresses a mebibyte at a time, so a bomb is caught as it unfolds."""
    # Between two layers, it could unfold without end and yield nothing.
    if len(response.headers.get_list("content-encoding", split_commas=True)) > 1:
        raise InvalidRequest(field, "arrives compressed more than once")
    data = bytearray()
    async for chunk in response.aiter_bytes():
        if len(data) + len(chunk) > limits.MAX_IMAGE_BYTES:
            reason = f"is an image of more than the limit of {limits.MAX_IMAGE_BYTES} bytes"
            raise InvalidRequest(field, reason)
        budget.spend(field, len(chunk))
        data += chunk
    if not data:
        raise InvalidRequest(field, "is an image of no bytes")
    return bytes(data)


def _host(url: httpx2.URL) -> str:
    return url.netloc.decode("ascii")[:100]


def _host_and_port(domain: str) -> tuple[bytes, int | None] | None:
    with suppress(httpx2.InvalidURL, ValueError):
        url = httpx2.URL(f"any://{domain.lower()}")  # a scheme with no default port
        if url.raw_host and not set(domain) & set("/?#@*,"):
            return url.raw_host, url.port
    logger.warning("%r of --allowed-media-domains allows nothing: write HOST or HOST:PORT.", domain)
    return None


@cache
def _tls_context() -> ssl.SSLContext:
    return httpx2.create_ssl_context()
