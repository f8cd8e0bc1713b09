"""The alert rules, the runbook and the dashboard agree with each other."""

import re

import pytest
import yaml

from tests.deploy.tools import run
from tests.observability.files import ALERTS, PANEL_QUERIES, ROOT

NAMES = [rule["alert"] for rule in ALERTS]


def test_the_runbook_has_one_entry_for_each_alert_and_each_alert_links_to_it():
    runbook = (ROOT / "docs/runbook.md").read_text()
    assert re.findall(r"^### (\w+)$", runbook, re.MULTILINE) == NAMES
    for rule in ALERTS:
        assert rule["annotations"]["runbook"] == f"docs/runbook.md#{rule['alert'].lower()}"


@pytest.mark.cluster
def test_each_alert_fires_when_it_should_and_stays_quiet_when_it_should():
    path = ROOT / "tests/observability/alerts_test.yaml"
    groups = yaml.safe_load(path.read_text())["tests"]
    checks = [check for group in groups for check in group["alert_rule_test"]]
    seen = {(check["alertname"], bool(check.get("exp_alerts"))) for check in checks}
    assert seen == {(name, fires) for name in NAMES for fires in (True, False)}
    assert "SUCCESS" in run("promtool", "test", "rules", path)


@pytest.mark.cluster
def test_prometheus_can_parse_every_query_of_the_dashboard(tmp_path):
    queries = [query.replace("$__rate_interval", "1m") for query in PANEL_QUERIES]
    rules = [{"record": f"query{index}", "expr": query} for index, query in enumerate(queries)]
    (tmp_path / "panels.yaml").write_text(yaml.dump({"groups": [{"name": "a", "rules": rules}]}))
    assert f"{len(rules)} rules found" in run(
        "promtool", "check", "rules", tmp_path / "panels.yaml"
    )
