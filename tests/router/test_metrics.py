from types import SimpleNamespace

from octavo_core.api.call import Delta
from router.metrics import Meter, RouterMetrics


def test_each_token_of_a_message_counts_with_its_share_of_the_gap(monkeypatch):
    clock = SimpleNamespace(monotonic=iter([0.0, 1.0, 1.125, 2.125]).__next__, time=lambda: 0)
    monkeypatch.setattr("router.metrics.time", clock)
    metrics = RouterMetrics()
    meter = Meter(metrics)
    meter.start("m", 1)
    for count in (1, 8, 1):
        meter.see(Delta(index=0, text="", token_ids=[5] * count))

    def value(part, **labels):
        name = f"octavo:inter_token_latency_seconds_{part}"
        return metrics.registry.get_sample_value(name, {"model_name": "m", **labels})

    assert (value("count"), value("sum")) == (9, 1.125)
    buckets = [value("bucket", le=bound) for bound in ("0.01", "0.025", "0.5", "1.0", "+Inf")]
    assert buckets == [0, 8, 8, 9, 9]
