"""The routes that show and set the sizes of the pools."""

from fastapi import FastAPI

from kvrelay.frontend.api.body import BodyReader
from kvrelay.frontend.cluster import Cluster
from kvrelay.state.store import Store


def add_routes(app: FastAPI, cluster: Cluster, store: Store | None, bodies: BodyReader) -> None:
    pass
