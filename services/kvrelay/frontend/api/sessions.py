"""The routes of sessions."""

from fastapi import FastAPI

from kvrelay.frontend.api.body import BodyReader
from kvrelay.frontend.api.model import ServedModel
from kvrelay.frontend.cluster import Cluster
from kvrelay.runtime.settings import FrontendSettings
from kvrelay.state.store import Store


def add_routes(
    app: FastAPI,
    settings: FrontendSettings,
    model: ServedModel,
    cluster: Cluster,
    store: Store | None,
    bodies: BodyReader,
) -> None:
    pass
