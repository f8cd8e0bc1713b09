"""The page at `/`, and what it reads. Its files are in `static`."""

from pathlib import Path

from fastapi import FastAPI, Response
from starlette.exceptions import HTTPException

from kvrelay.frontend.dispatch.cluster import Cluster
from kvrelay.frontend.http.replies import bytes_response, json_response
from kvrelay.frontend.text.model import ServedModel

_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    # With trusted types required and no policy allowed, no string can be parsed as markup.
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
}


def add_routes(app: FastAPI, model: ServedModel, cluster: Cluster) -> None:
    files = {
        path.name: (path.read_bytes(), _MEDIA_TYPES[path.suffix])
        for path in Path(__file__).with_name("static").iterdir()
        if path.suffix in _MEDIA_TYPES
    }
    index = files.pop("index.html")

    @app.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
    async def show_page() -> Response:
        return _guarded(bytes_response(*index))

    # A route of its own, and ahead of the files, because unlike them it needs the admin key.
    @app.get("/page/data", include_in_schema=False)
    async def show_data() -> Response:
        return _guarded(json_response({"model": model.name, **await cluster.overview()}))

    @app.get("/page/{name}", include_in_schema=False)
    async def show_file(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        return _guarded(bytes_response(*files[name]))


def _guarded(response: Response) -> Response:
    response.headers.update(_HEADERS)
    return response
