"""Which key a route needs. A route that is not listed here needs an admin key."""

import hashlib
import hmac
from collections.abc import Mapping, Sequence

from starlette.requests import Request
from starlette.types import Scope

from kvrelay.frontend.errors import ApiError
from kvrelay.runtime.tenants import ADMIN_TENANT, DEFAULT_TENANT, Tenant

_PROBES = frozenset({"/health", "/ready", "/metrics", "/version", "/openapi.json"})
_PAGE_FILES = frozenset({"/", "/page/{name}"})
"""They hold no data, and a browser must load them before it can ask for a key."""
_CLIENT_PREFIXES = ("/v1/", "/tokenize", "/detokenize")
_KEY_DIGEST = "kvrelay.key_digest"
_TENANT = "kvrelay.tenant"


def owner_of(request: Request) -> str:
    """Names the key that admitted a request. Without --api-key, all clients are one owner."""
    digest = request.scope.get(_KEY_DIGEST)
    return hashlib.sha256(b"owner" + digest).hexdigest()[:32] if digest else "anyone"


def tenant_of(scope: Scope) -> str:
    """The name of the tenant whose key admitted a request."""
    name: str = scope.get(_TENANT, DEFAULT_TENANT)
    return name


class Keys:
    def __init__(self, tenants: Mapping[str, Tenant], admin_keys: Sequence[str]) -> None:
        """`tenants` are by API key."""
        self._names = {_digest(key.encode()): tenant.name for key, tenant in tenants.items()}
        self._api = list(self._names)
        self._admin = [_digest(key.encode()) for key in admin_keys]

    async def check(self, request: Request) -> None:
        # The route that matched decides, not the URL, which a client can spell in many ways.
        route: str = request.scope["route"].path
        for_clients = route.startswith(_CLIENT_PREFIXES)
        guarded = self._api if for_clients else self._api or self._admin
        if route in _PROBES or route in _PAGE_FILES or not guarded:
            return
        # Anthropic's clients may send both headers, one of them with a key for another server.
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        keys = [bearer if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
        offers = [_digest(key.encode("latin-1").strip()) for key in keys if key]
        for offered in offers:
            if _among(offered, self._admin) or (for_clients and _among(offered, self._api)):
                request.scope[_KEY_DIGEST] = offered
                request.scope[_TENANT] = self._names.get(offered, ADMIN_TENANT)
                return
        if any(_among(offered, self._api) for offered in offers):
            message = "This route needs an admin key (--admin-key)."
            raise ApiError(403, message, code="admin_key_required")
        message = "The key is missing or wrong. Send it as 'Authorization: Bearer <key>'."
        raise ApiError(401, message, code="invalid_api_key")


def _digest(key: bytes) -> bytes:
    """Digests are equally long, so comparing them does not give away a key's length."""
    return hashlib.sha256(key).digest()


def _among(offered: bytes, digests: list[bytes]) -> bool:
    return sum(hmac.compare_digest(offered, digest) for digest in digests) > 0
