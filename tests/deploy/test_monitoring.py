"""The alert rules and the dashboard, with promtool and a real Prometheus."""

import json
import os
import shutil
import subprocess
import urllib.parse
from functools import partial

import pytest
import yaml

from benchmarks import runs
from benchmarks.runs import ROOT
from tests.support.cluster import get
from tests.support.programs import output, tool
from tests.support.serving import serve

pytestmark = pytest.mark.deploy

MONITORING = ROOT / "deploy/monitoring"


def read(name):
    return yaml.safe_load((MONITORING / name).read_text())


def start_prometheus(cluster, config):
    address = cluster.port()
    command = tool("prometheus", f"--web.listen-address={address}", f"--config.file={config}")
    # With no other variables, it cannot find a Kubernetes cluster that the tests happen to run in.
    process = subprocess.Popen(
        command, cwd=cluster.folder, env={"PATH": os.environ["PATH"]}, stderr=subprocess.DEVNULL
    )
    cluster.callback(lambda: (process.kill(), process.wait()))
    runs.wait_for(lambda: process.poll() is not None or get(address, "/-/ready")[0] == 200, "Prometheus")
    return address


def test_promtool_accepts_composes_config():
    assert "SUCCESS" in output(tool("promtool", "check", "config", MONITORING / "prometheus.yml"))


def test_prometheus_accepts_the_config_for_kubernetes(cluster):
    """Debian's promtool is built without discovery from Kubernetes."""
    address = start_prometheus(cluster, ROOT / "deploy/kubernetes/components/monitoring/prometheus.yml")
    assert "kubernetes_sd_configs" in get(address, "/api/v1/status/config")[1]


def test_each_alert_fires_when_it_should():
    assert "SUCCESS" in output(tool("promtool", "test", "rules", MONITORING / "alerts.test.yml"))
    cases = [case for test in read("alerts.test.yml")["tests"] for case in test["alert_rule_test"]]
    alerts = {rule["alert"] for rule in read("alerts.yml")["groups"][0]["rules"]}
    assert {case["alertname"] for case in cases if case["exp_alerts"]} == alerts
    assert {case["alertname"] for case in cases if not case["exp_alerts"]} == alerts


class Prometheus:
    """With the project's config, but for Compose's DNS: each target is given the name that it would have."""

    def __init__(self, cluster, services):
        config = read("prometheus.yml")
        [job] = config["scrape_configs"]
        job["static_configs"] = [
            {"targets": [str(services[name].http)], "labels": {"__meta_dns_name": name}}
            for name in job.pop("dns_sd_configs")[0]["names"]
        ]
        (cluster.folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        shutil.copy(MONITORING / "alerts.yml", cluster.folder)
        self.address = start_prometheus(cluster, "prometheus.yml")

    def values(self, query):
        status, body = get(self.address, f"/api/v1/query?{urllib.parse.urlencode({'query': query})}")
        found = json.loads(body)["data"]["result"] if status == 200 else []
        return [series for series in found if series["value"][1] != "NaN"]

    def firing(self):
        return {series["metric"]["alertname"] for series in self.values('ALERTS{alertstate="firing"}')}


def test_the_dashboard_has_data_and_the_stall_alert_follows_the_replica(cluster):
    tool("prometheus")
    services = {
        "learner": cluster.learner("CartPole-v1", "--steps", "1e9"),
        "inference": cluster.worker("inference"),
        "env-server": cluster.worker("env-server"),
    }
    cluster.wait_for_updates(2)
    services["serve"], client = serve(cluster, cluster.out)
    services["serve"].http = client.address
    prometheus = Prometheus(cluster, services)

    def has_data(query):
        return client.ok("/act", observation=[0] * 4) and prometheus.values(query.replace("$run", "compose"))

    panels = json.loads((MONITORING / "grafana/dashboards/rollcast.json").read_text())["panels"]
    for query in (target["expr"] for panel in panels for target in panel["targets"]):
        runs.wait_for(partial(has_data, query), query, every=0.5)
        assert not prometheus.values(query.replace("$run", "another"))
    assert not prometheus.firing()

    services["inference"].kill()
    runs.wait_for(lambda: "RollcastStalled" in prometheus.firing(), "the alert", seconds=200, every=1)
    assert prometheus.values('ALERTS{alertname="RollcastWaiting", on="inference", run="compose"}')
    cluster.worker("inference")
    runs.wait_for(lambda: "RollcastStalled" not in prometheus.firing(), "the alert's end", every=1)
