"""Decides whether a new request is taken at all. Pure.

Contract:
- `admit` counts a request in, or raises ApiError and changes nothing. It gives 400 if no worker of
  a pool could ever serve a prompt, and 429 if a whole pool is full, if its tenant is at a limit,
  or if this frontend is full and the request is more than its fair share.
- An empty pool refuses nothing, since a worker may yet join. Placement bounds that wait.
- Each admitted request gets `on_end` once, when nothing of it is left on workers, and then
  `on_release` once, when its response is over.
- What others hold beyond their shares keeps nobody out, so the total can pass --max-pending.
  A request that is larger than half of that has to find room only for that half.
"""

from collections.abc import Iterable

from kvrelay.frontend.dispatch.accounts import Account
from kvrelay.frontend.dispatch.prompt import Prompt
from kvrelay.frontend.dispatch.request import Request
from kvrelay.frontend.dispatch.roster import Roster, Worker
from kvrelay.frontend.dispatch.routing import Requirements, missing_capabilities, roles_for
from kvrelay.frontend.errors import ApiError
from kvrelay.kv.footprint import Footprint
from kvrelay.protocol import capabilities
from kvrelay.protocol.messages import RoleName, Share
from kvrelay.runtime.tenants import Tenant
from kvrelay.scheduling.shares import Ledger

UNREAD_FACTOR = 4
"""The limit on `Admission.unread`, as a multiple of --max-pending."""


class Admission:
    def __init__(self, roster: Roster, max_pending: int, tenants: Iterable[Tenant] = ()) -> None:
        self._roster = roster
        self._max_pending = max_pending
        self.accounts = {tenant.name: Account(tenant) for tenant in tenants}
        """By name. A tenant that is not configured gets one with no limits."""
        self._pending: Ledger[Request] = Ledger()
        self._unread: Ledger[Request] = Ledger()

    @property
    def pending(self) -> int:
        """Choices of the requests that have not ended."""
        return self._pending.total

    @property
    def unread(self) -> int:
        """Choices of ended requests whose clients are still reading.

        They have a limit of their own, so that a slow reader does not keep new requests out.
        """
        return self._unread.total

    def pending_of(self, tenant: str) -> int:
        return self._pending.of_tenant(Share("", tenant))

    def admit(self, request: Request, now_s: float = 0.0) -> None:
        prompts = [subrequest.prompt for subrequest in request.subrequests]
        name, most = prompts[0].tenant, self._max_pending
        account = self.accounts.get(name) or self.accounts.setdefault(name, Account(Tenant(name)))
        share = Share(request.id, name, account.tenant.weight, prompts[0].priority)
        is_new = prompts[0].resume is None  # Otherwise another frontend has charged for it.
        if is_new:
            account.check(request.size, self.pending_of(name), now_s)
        for prompt in prompts:
            self._check_pools(prompt)
        if not self._pending.has_room(share, min(request.size, max(1, most // 2)), most):
            raise _overloaded(f"{self.pending} choices are already pending")
        if not self._unread.has_room(share, 1, UNREAD_FACTOR * most):
            raise _overloaded(f"clients have yet to read {self.unread} choices")
        if is_new:
            account.spend(sum(len(prompt.tokens) for prompt in prompts))
        request.account, request.share = account, share
        self._pending.hold(request, share, request.size)

    def on_end(self, request: Request) -> None:
        self._pending.release(request)
        self._unread.hold(request, request.share, request.size)

    def on_release(self, request: Request) -> None:
        self._unread.release(request)

    def tick(self, now_s: float) -> None:
        for account in self.accounts.values():
            account.settle(now_s)

    def _check_pools(self, prompt: Prompt) -> None:
        roster, sampling = self._roster, prompt.sampling
        needs = Requirements(
            len(prompt.tokens), sampling.max_tokens, prompt.n, capabilities.needed_for(sampling)
        )
        for role in roles_for(roster, needs):
            # Decode may be standing in for an absent prefill pool, which could still come back.
            if role in needs.roles or not roster.expects_prefill():
                self._check_servable(role, needs)
            if roster.is_full(role):
                raise pool_is_full(role)

    def _check_servable(self, role: RoleName, needs: Requirements) -> None:
        roster = self._roster
        alone = roster.does_without_prefill(None) and not roster.expects_prefill()
        if missing := missing_capabilities(roster, role, needs, alone=alone):
            message = f"No {role} worker has a capability that this request needs: {missing}."
            raise ApiError(400, message, code="missing_capability")
        capable = [worker for worker in roster.pool(role) if needs.is_supported_by(worker)]
        if capable and not any(map(needs.fits, capable)):
            raise _too_long(needs, capable)


def pool_is_full(role: RoleName) -> ApiError:
    return _overloaded(f"the queue of every {role} worker is full")


def _overloaded(cause: str) -> ApiError:
    return ApiError(429, f"The server is overloaded: {cause}.", code="overloaded")


def _too_long(needs: Requirements, pool: list[Worker]) -> ApiError:
    largest = max((worker.info for worker in pool), key=lambda info: info.num_blocks)
    prompt_tokens, max_tokens, n = needs.known_tokens, needs.max_new_tokens, needs.choices
    blocks = Footprint.of(largest).blocks_needed(largest.role, prompt_tokens, max_tokens, n)
    return ApiError(
        400,
        f"The prompt ({prompt_tokens} tokens), max_tokens ({max_tokens}) and n ({n}) need "
        f"{blocks} KV blocks, and a {largest.role} worker has {largest.num_blocks}, with a "
        f"context of {largest.context_len} tokens.",
        param="max_tokens" if max_tokens > prompt_tokens else "prompt",
        code="context_length_exceeded",
    )
