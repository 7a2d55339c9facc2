"""What the tests of records do to a router, as its users would."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import httpx2

from octavo import Client, SamplingParams
from tests.support.scraping import samples
from tests.support.services import PATIENCE, run_octavo, wait_for

FAILING_TOKEN = 49_000
PRIVATE = "mulberry"  # a word of every text prompt
KEYS = """
keys:
  - {name: ops, key: ops-secret, admin: true}
  - {name: red, key: red-secret}
  - {name: blue, key: blue-secret}
"""


def tokens(count):
    return SamplingParams(max_tokens=count, ignore_eos=True)


def auth(key):
    return {"authorization": f"Bearer {key}-secret"}


def phases_of(receipt):
    """Of a receipt from either API, or of a choice's record."""
    get = receipt.get if isinstance(receipt, dict) else lambda name: getattr(receipt, name)
    return [get(f"{phase}_seconds") for phase in ("prepare", "queue", "prefill", "decode")]


class Fleet(ExitStack):
    def __init__(self, cluster, scheduler, router, keys_file):
        super().__init__()
        self.cluster, self.scheduler, self.keys_file = cluster, scheduler, keys_file
        self.router = router
        # Each request has a connection of its own, so any of a router's processes may get it.
        limits = httpx2.Limits(max_keepalive_connections=0)
        self.http = self.enter_context(
            httpx2.Client(base_url=router.http_url, timeout=PATIENCE, limits=limits)
        )
        self.grpc = {
            key: self.enter_context(Client(router.grpc_address, api_key=f"{key}-secret"))
            for key in ("red", "blue")
        }
        self._threads = ThreadPoolExecutor(8)
        self.callback(self._threads.shutdown, wait=False)

    @contextmanager
    def another_router(self, **options):
        router = self.cluster.router(self.scheduler, api_keys_file=self.keys_file, **options)
        with Fleet(self.cluster, self.scheduler, router, self.keys_file) as other:
            other.wait_for_models("fake")
            yield other
        if router.process.poll() is None:
            router.process.terminate()
        assert router.wait() == 0

    def wait_for_models(self, *names):
        def served():
            models = self.http.get("/v1/models", headers=auth("ops")).json()["data"]
            return {model["id"] for model in models}

        self.router.ready()
        wait_for(lambda: served() >= set(names), f"the models {names}")

    def complete(self, label, key="red", headers=(), **fields):
        body = {"model": "fake", "prompt": f"A {PRIVATE} tree", "max_tokens": 3, "ignore_eos": True}
        headers = {"x-request-id": label, **auth(key), **dict(headers)}
        return self.http.post("/v1/completions", json=body | fields, headers=headers)

    def start(self, label, model, count, key="red", prompt=(1, 2)):
        """A gRPC call in a thread. The future gives its output and its latency."""

        def call():
            began = time.monotonic()
            result = self.grpc[key].generate(prompt, tokens(count), model=model, request_id=label)
            return result.outputs[0], time.monotonic() - began

        return self._threads.submit(call)

    @contextmanager
    def holding_a_row(self, model, label="holder"):
        stream = self.grpc["red"].generate_stream([9], tokens(8000), model=model, request_id=label)
        with closing(stream):
            next(stream)
            yield

    def find(self, request_id, key="ops"):
        reply = self.http.get("/explain", params={"request_id": request_id}, headers=auth(key))
        return reply.raise_for_status().json()["requests"]

    def ended(self, request_id, key="ops"):
        """Its record and its sentences. A reply can reach its client just before it is closed."""

        def closed():
            found = self.find(request_id, key)
            return found if found and found[0]["record"]["state"] != "open" else None

        found = wait_for(closed, f"the end of {request_id}")[0]
        return found["record"], "\n".join(found["text"])

    def wait_for_phase(self, request_id, condition):
        """Until the phase that an open request is in meets the condition."""

        def is_met():
            choices = [c for each in self.find(request_id) for c in each["record"]["choices"]]
            return choices and condition(choices[0]["phases"][-1])

        wait_for(is_met, f"a phase of {request_id}")

    def samples(self):
        return samples(self.router)


def explain(*arguments, key="red"):
    return run_octavo("explain", *arguments, "--api-key", f"{key}-secret")
