"""Gives a request its claim on the memory budget, and releases it once the reply is out."""

from starlette.types import ASGIApp, Receive, Scope, Send

from kvrelay.frontend.http.access import tenant_of
from kvrelay.frontend.limits import CONNECTION_BYTES
from kvrelay.frontend.memory import Claim, MemoryBudget
from kvrelay.runtime.http import HEADER_BYTES

_BUDGET, _CLAIM = "kvrelay.budget", "kvrelay.claim"


class Claims:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp, budget: MemoryBudget) -> None:
        self._app, self._budget = app, budget

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[_BUDGET] = self._budget
        try:
            await self._app(scope, receive, send)
        finally:
            if _CLAIM in scope:
                scope[_CLAIM].release()


def claim_of(scope: Scope) -> Claim:
    """It is made at the first call, when the key has been checked. A probe never needs one."""
    claim: Claim | None = scope.get(_CLAIM)
    if claim is None:
        claim = scope[_CLAIM] = Claim(scope[_BUDGET], tenant_of(scope))
        headers = sum(HEADER_BYTES + len(name) + len(value) for name, value in scope["headers"])
        url = len(scope["raw_path"]) + len(scope["query_string"])
        claim.hold("connection", CONNECTION_BYTES + headers + 3 * url)
    return claim
