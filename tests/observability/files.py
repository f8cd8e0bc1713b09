"""What the alert rules and the dashboard ask of Prometheus."""

import json
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
_FILES = ROOT / "charts/kvrelay/files"

ALERTS = [
    rule
    for group in yaml.safe_load((_FILES / "alerts.yaml").read_text())["groups"]
    for rule in group["rules"]
]
_PANELS = json.loads((_FILES / "dashboard.json").read_text())["panels"]
PANEL_QUERIES = [target["expr"] for panel in _PANELS for target in panel.get("targets", [])]
