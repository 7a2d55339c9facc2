"""A real Prometheus that scrapes a cluster's services and evaluates the chart's alert rules."""

import time

import httpx2
import yaml

from tests.support.programs import ROOT, find_program
from tests.support.services import Service, free_port, wait_for

RULES = ROOT / "deploy/helm/octavo/files/alerts.yml"


class Prometheus(Service):
    """The cluster ends it. It looks for targets only 5 s after its start, so make it early."""

    def __init__(self, cluster, targets, rules=RULES, labels=({},)):
        """Each target is scraped once under each set of `labels`."""
        port, config = free_port(), cluster.folder / "prometheus.yml"
        addresses = [f"127.0.0.1:{each.port}" for each in targets]
        jobs = [
            {"job_name": f"job-{number}", "static_configs": [{"targets": addresses, "labels": own}]}
            for number, own in enumerate(labels)
        ]
        settings = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "500ms"},
            "rule_files": [str(rules)],
            "scrape_configs": jobs,
        }
        config.write_text(yaml.safe_dump(settings))
        command = [find_program("prometheus"), f"--config.file={config}"]
        command += [f"--web.listen-address=127.0.0.1:{port}"]
        command += [f"--storage.tsdb.path={cluster.folder / 'prometheus'}"]
        super().__init__(command, cluster.folder / "prometheus.log", port)
        cluster.services.append(self)
        self._targets = len(targets) * len(labels)

    def scraped(self):
        """Waits until every target has answered a scrape that began after this call."""
        fresh = f"up == 1 and timestamp(up) > {time.time()}"
        self.ready()
        wait_for(lambda: len(self.query(fresh)) == self._targets, "a scrape")
        return self

    def healthy(self):
        try:
            return httpx2.get(f"{self.http_url}/-/ready").is_success
        except httpx2.TransportError:
            return False

    def query(self, expression):
        return self._get("query", query=expression)["result"]

    def alerts(self):
        """Those whose rule holds now, whether or not it has yet held for its `for`."""
        rules = [rule for group in self._get("rules")["groups"] for rule in group["rules"]]
        assert [rule for rule in rules if rule["health"] == "err"] == []
        return [alert for rule in rules for alert in rule["alerts"]]

    def wait_for_alert(self, name, states=("pending", "firing"), **labels):
        """Returns its summary."""
        wanted = (labels | {"alertname": name}).items()

        def find():
            alerts = [alert for alert in self.alerts() if alert["state"] in states]
            return [alert for alert in alerts if wanted <= alert["labels"].items()]

        summary = wait_for(find, name)[0]["annotations"]["summary"]
        assert "error expanding" not in summary and "<no value>" not in summary
        return summary

    def _get(self, path, **query):
        reply = httpx2.get(f"{self.http_url}/api/v1/{path}", params=query, timeout=60)
        assert reply.is_success, reply.text
        return reply.json()["data"]
