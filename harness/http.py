"""HTTP clients that are cheap to make and to poll with."""

import httpx

NO_TLS = {"verify": False, "trust_env": False}
"""Services speak plain HTTP, and loading the trusted certificates takes 50 ms for each client."""


def get(url, **options):
    return httpx.get(url, **NO_TLS, **options)
