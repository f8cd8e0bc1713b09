"""`kvrelay status`, `scale` and `drain`, which talk to a running frontend."""

import contextlib
import json
import time
from collections import defaultdict
from typing import Any
from urllib.parse import quote

import httpx
from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from kvrelay.runtime.errors import StartupError

_REFRESH_S = 1.0
_TIMEOUT_S = 30
"""Longer than a frontend waits for the controller."""


class Frontend:
    def __init__(self, url: str, admin_key: str | None) -> None:
        self.url = base_url(url)
        # The variable may hold the list of keys that the server was given.
        key = (admin_key or "").split(",")[0].strip()
        if not key.isprintable():
            raise StartupError("--admin-key holds a control character")
        self._http = httpx.Client(
            base_url=self.url,
            headers={b"Authorization": f"Bearer {key}".encode()} if key else None,
            timeout=httpx.Timeout(_TIMEOUT_S, connect=5),
            # A proxy could not reach this machine's loopback.
            trust_env=self.url.host not in ("localhost", "127.0.0.1", "::1"),
        )
        self._where = self.url.copy_with(userinfo=b"")

    def status(self) -> dict[str, Any]:
        return self._call("GET", "pools") | self._call("GET", "workers")

    def resize(self, sizes: dict[str, int]) -> dict[str, Any]:
        return self._call("PUT", "pools", sizes)

    def drain(self, worker_id: str) -> None:
        self._call("POST", f"workers/{quote(worker_id, safe='')}/drain", expected="state")

    def _call(
        self, method: str, route: str, body: object = None, expected: str = ""
    ) -> dict[str, Any]:
        """A frontend's reply has the field `expected`, or else one named like the route."""
        try:
            reply = self._http.request(method, route, json=body)
        except httpx.HTTPError as error:
            raise StartupError(f"cannot reach kvrelay at {self._where}: {error}") from error
        if reply.status_code in (401, 403):
            raise StartupError(
                f"{self._where} needs one of the keys that its --admin-key was given: "
                "pass --admin-key, or set KVRELAY_ADMIN_KEY"
            )
        with contextlib.suppress(ValueError, KeyError, TypeError):
            fields = reply.json()
            if reply.is_success and (expected or route) in fields:
                return dict(fields)
            raise StartupError(fields["error"]["message"])
        raise StartupError(f"{self._where} is not a kvrelay frontend (HTTP {reply.status_code})")


def base_url(text: str) -> httpx.URL:
    """Takes host:port, and the base URL that an OpenAI client is given, too."""
    text = text.strip().rstrip("/").removesuffix("/v1")
    with contextlib.suppress(httpx.InvalidURL, UnicodeError):
        url = httpx.URL(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.host and (url.port or 0) <= 65535:
            return url
    raise StartupError("--url must look like http://host:port")


def scale(frontend: Frontend, sizes: dict[str, int], wait_s: float | None) -> None:
    view = frontend.resize(sizes)
    for role, pool in view["pools"].items():
        print(f"{role}: {pool['desired']} desired, {pool['ready']} ready", flush=True)
    if view["mode"] == "autoscale":
        print("The autoscaler is on, and will change these sizes again as the load calls for it.")
    if wait_s is None:
        return
    deadline_s = time.monotonic() + wait_s
    while behind := [
        f"{role} has {pool['ready']} of {sizes[role]} workers ready and {pool['draining']} draining"
        + (f" ({pool['reason']})" if pool["reason"] else "")
        for role, pool in view["pools"].items()
        if role in sizes and (pool["ready"] != sizes[role] or pool["draining"])
    ]:
        if time.monotonic() > deadline_s:
            raise StartupError(f"after {wait_s:g} s, {' and '.join(behind)}")
        time.sleep(_REFRESH_S / 4)
        view = frontend.status()
    print("The pools have reached their sizes.")


def drain(frontend: Frontend, worker_id: str, wait_s: float | None) -> None:
    frontend.drain(worker_id)
    print(f"{worker_id} is draining.", flush=True)
    if wait_s is None:
        return
    deadline_s = time.monotonic() + wait_s
    while any(worker["id"] == worker_id for worker in frontend.status()["workers"]):
        if time.monotonic() > deadline_s:
            raise StartupError(f"after {wait_s:g} s, {worker_id} is still draining")
        time.sleep(_REFRESH_S / 4)
    print(f"{worker_id} has left.")


def show_status(frontend: Frontend, *, watch: bool, as_json: bool) -> None:
    """While watching, a frontend that stops answering is shown as such, and tried again."""
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 200  # Lines in a pipe are not folded.
    status = frontend.status()
    in_place = watch and console.is_terminal and not as_json
    with (
        contextlib.suppress(KeyboardInterrupt),
        Live(console=console, auto_refresh=False) if in_place else contextlib.nullcontext() as live,
    ):
        while True:
            if as_json:
                print(json.dumps(status, indent=None if watch else 2), flush=True)
            elif live:
                live.update(_render(status), refresh=True)
            else:
                console.print(_render(status))
            if not watch:
                return
            time.sleep(_REFRESH_S)
            try:
                status = frontend.status()
            except StartupError as error:
                status = {"error": str(error)}


def _render(status: dict[str, Any]) -> RenderableType:
    if "error" in status:
        return Text(status["error"])
    pools = _table("pool", "desired", "ready", "draining", "running", "waiting", "KV held")
    workers = _table("worker", "state", "pid", "running", "waiting", "KV held", "cached")
    notes = []
    for role, pool in status["pools"].items():
        members = sorted((w for w in status["workers"] if w["role"] == role), key=lambda w: w["id"])
        _row(pools, role, pool["desired"], pool["ready"], pool["draining"], *_load(members))
        for worker in members:
            cells = worker["id"], worker["state"], worker["pid"], *_load([worker])
            _row(workers, *cells, _share([worker], "cached"))
        if pool["reason"]:
            notes.append(Text(f"{role}: {pool['reason']}"))
    controller = status["controller"]
    sized_by = f"{controller} ({status['mode']})" if controller else "none"
    models = _models(status["workers"])
    return Group(pools, "", workers, "", *models, Text(f"controller: {sized_by}"), *notes)


def _models(workers: list[dict[str, Any]]) -> list[Text]:
    """Workers and frontends of the first release name no model."""
    names: dict[str, str] = {}
    members: defaultdict[str, list[str]] = defaultdict(list)
    for worker in workers:
        members[worker["fingerprint"]].append(worker["id"])
        if worker.get("model"):
            revision = f" at {worker['revision'][:12]}" if worker["revision"] else ""
            names[worker["fingerprint"]] = worker["model"] + revision
    if len(members) < 2:
        return [Text(f"model: {name}") for name in names.values()]
    return [
        Text(f"Workers have {len(members)} sets of weights or KV layouts:", "yellow"),
        *(
            Text(f"  {names.get(each, 'unnamed')} ({each}): {', '.join(sorted(ids))}")
            for each, ids in members.items()
        ),
    ]


def _table(first: str, *others: str) -> Table:
    table = Table(first, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for header in others:
        table.add_column(header, justify="right")
    return table


def _row(table: Table, *cells: object) -> None:
    table.add_row(*(Text("-" if cell is None else str(cell)) for cell in cells))


def _load(workers: list[dict[str, Any]]) -> tuple[int, int, str | None]:
    running, waiting = (sum(w[name] for w in workers) for name in ("running", "waiting"))
    return running, waiting, _share(workers, "held")


def _share(workers: list[dict[str, Any]], kind: str) -> str | None:
    total = sum(worker["blocks"]["total"] for worker in workers)
    return f"{sum(worker['blocks'][kind] for worker in workers) / total:.0%}" if total else None
