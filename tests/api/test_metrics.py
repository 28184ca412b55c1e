import json
import re

import httpx
import yaml
from prometheus_client.parser import text_string_to_metric_families

from harness.prometheus import DASHBOARD, RULES
from harness.waiting import eventually


def scrape(platform):
    """Every program's families, found as Prometheus would find them."""
    listed = platform.data_dir / "metrics-targets.json"
    eventually(listed.exists)
    urls = [f"http://{it['targets'][0]}/metrics" for it in json.loads(listed.read_text())]
    texts = [httpx.get(url, trust_env=False).raise_for_status().text for url in urls]
    return [family for text in texts for family in text_string_to_metric_families(text)]


def total(platform, name, **labels):
    samples = [sample for family in scrape(platform) for sample in family.samples]
    return sum(
        it.value for it in samples if it.name == name and labels.items() <= it.labels.items()
    )


def test_every_metric_in_a_rule_or_panel_is_exported_and_none_is_labelled_with_an_id(platform, box):
    rules = [
        rule for group in yaml.safe_load(RULES.read_text())["groups"] for rule in group["rules"]
    ]
    panels = json.loads(DASHBOARD.read_text())["panels"]
    queries = [*rules, *(target for panel in panels for target in panel.get("targets", []))]
    named = {name for it in queries for name in re.findall(r"fireyard[_:][\w:]+", it["expr"])}
    named -= {rule.get("record") for rule in rules}
    box.suspend()

    def missing():
        families = scrape(platform)
        samples = {sample.name for family in families for sample in family.samples}
        # Some have no sample while nothing is wrong. The drills see those.
        return named - samples - {family.name for family in families if family.type == "gauge"}

    assert len(named) > 20
    eventually(lambda: not missing(), explain=missing)
    assert box.id not in str(scrape(platform))


def test_metrics_count_what_happened(platform):
    def read():
        return [
            total(platform, "fireyard_create_seconds_count"),
            total(platform, "fireyard_snapshot_stored_bytes_total"),
            total(platform, "fireyard_gateway_decisions_total", protocol="dns", outcome="refused"),
        ]

    before = read()
    with platform.create() as box:
        box.run("getent hosts refused.test")
        refusals = sum(decision.count for decision in box.egress(allowed=False))
        saved = box.checkpoint()
    platform.client.delete_checkpoint(saved.id)

    creates, stored, refused = (now - then for now, then in zip(read(), before, strict=True))
    assert creates == 1
    assert stored >= saved.stored_bytes > 0  # The boot snapshot may have been stored too.
    assert refused == refusals > 0
