"""The page at `/`, and what it reads."""

from fastapi import FastAPI

from kvrelay.frontend.api.model import ServedModel
from kvrelay.frontend.cluster import Cluster


def add_routes(app: FastAPI, model: ServedModel, cluster: Cluster) -> None:
    pass
