from octavo_core.runtime.probes import ProbeReply, serve_probes
from octavo_core.settings.router import RouterSettings
from octavo_core.settings.service import DialSettings, ServiceSettings
from router.diagnostics import scrape as scraping
from router.dispatch import Dispatcher
from router.routing.fleet import Fleet


async def test_scrapes_share_one_tls_context_and_outlive_a_source_that_fails(monkeypatch):
    contexts, client = [], scraping.httpx2.AsyncClient

    def spy(*, verify, **options):
        contexts.append(verify)
        return client(verify=verify, **options)

    monkeypatch.setattr(scraping.httpx2, "AsyncClient", spy)
    dispatcher = Dispatcher(Fleet(ServiceSettings(), DialSettings(), 0), None, RouterSettings())
    with serve_probes("127.0.0.1", 0, {"/a": lambda: ProbeReply(200, b"steps 3\n")}) as port:
        sources = [f"{name}=http://127.0.0.1:{port}/{name}" for name in "ab"]
        for _ in range(2):
            text = (await scraping.scrape(dispatcher, sources)).decode()
            assert 'steps{source="a"} 3.0' in text and 'source_up{source="b"} 0.0' in text
    assert contexts[0] is contexts[1]
