"""Reads a running service's HTTP port."""

import httpx2
from prometheus_client.parser import text_string_to_metric_families

from tests.support.services import PATIENCE


def get(service, path):
    return httpx2.get(service.http_url + path, timeout=PATIENCE, trust_env=False)


def samples(service):
    text = get(service, "/metrics").raise_for_status().text
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def metric(service, name, **labels):
    """The sum of the series that have these labels, or None if there is none."""
    values = [
        sample.value
        for sample in samples(service)
        if sample.name == f"octavo:{name}" and labels.items() <= sample.labels.items()
    ]
    return sum(values) if values else None
