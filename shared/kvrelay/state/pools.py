"""Where frontends and the controller of the pools (`kvrelay up` or the operator) meet.

    pools:report    JSON: the desired sizes, under the lease of the one controller that may act
    pools:orders    list of JSON orders that no controller has taken yet

An order is carried out once and then forgotten, so it can never undo a later `kubectl scale`.
"""

import os
from pathlib import Path
from typing import Literal, Protocol, Self

import msgspec
from msgspec import Struct

from kvrelay.protocol.messages import RoleName
from kvrelay.state.space import EVEN_IF_FULL
from kvrelay.state.store import PREFIX, Store, StoreError

CONTROLLER_LEASE_S = 10
ORDER_TTL_S = 15
FOLDER_VARIABLE = "_KVRELAY_POOLS_FOLDER"
"""How an embedded `up` tells its frontend where their `FolderScalingStore` is."""

Sizes = dict[RoleName, int]
Mode = Literal["manual", "autoscale", "dry-run"]


class ResizeOrder(Struct, frozen=True):
    id: str
    sizes: Sizes
    """A pool that is left out keeps its size."""


class PoolReport(Struct, frozen=True):
    desired: int | None
    """None while it cannot be read."""
    min: int
    max: int
    reason: str | None


class ControllerReport(Struct, frozen=True):
    controller_id: str
    controller: str
    mode: Mode
    pools: dict[RoleName, PoolReport]
    refusals: dict[str, str | None]
    """For each recent order, why it was refused, or None if it was carried out."""


class ScalingStore(Protocol):
    """A controller publishes reports and takes orders, and frontends do the reverse.

    Each method may raise StoreError.
    """

    async def publish(self, report: ControllerReport) -> bool:
        """False, with nothing written, if another controller has the lease."""

    async def retire(self, controller_id: str) -> None:
        """Give up the lease, if this controller has it."""

    async def read(self) -> ControllerReport | None: ...
    async def submit(self, order: ResizeOrder) -> None: ...
    async def withdraw(self, order: ResizeOrder) -> None: ...
    async def take_orders(self) -> list[ResizeOrder]: ...
    async def worker_addresses(self) -> list[str]: ...


class RedisScalingStore:
    _REPORT, _ORDERS = f"{PREFIX}pools:report", f"{PREFIX}pools:orders"
    # Sets the report, or with no time to live deletes it, unless it is another controller's.
    _IF_OURS = f"""{EVEN_IF_FULL}
        local held = redis.call('get', KEYS[1])
        if held and cjson.decode(held).controller_id ~= ARGV[1] then return 0 end
        if ARGV[2] then redis.call('set', KEYS[1], ARGV[2], 'ex', ARGV[3])
        else redis.call('del', KEYS[1]) end
        return 1
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._if_ours = store.redis.register_script(self._IF_OURS)

    async def publish(self, report: ControllerReport) -> bool:
        with self._store.errors():
            data = msgspec.json.encode(report).decode()
            values = [report.controller_id, data, str(CONTROLLER_LEASE_S)]
            return bool(await self._if_ours([self._REPORT], values))

    async def retire(self, controller_id: str) -> None:
        with self._store.errors():
            await self._if_ours([self._REPORT], [controller_id])

    async def read(self) -> ControllerReport | None:
        with self._store.errors():
            data = await self._store.redis.get(self._REPORT)
        return msgspec.json.decode(data, type=ControllerReport) if data else None

    async def submit(self, order: ResizeOrder) -> None:
        await self._store.even_if_full(
            ("RPUSH", self._ORDERS, msgspec.json.encode(order).decode()),
            ("EXPIRE", self._ORDERS, ORDER_TTL_S),
        )

    async def withdraw(self, order: ResizeOrder) -> None:
        with self._store.errors():
            await self._store.redis.lrem(self._ORDERS, 0, msgspec.json.encode(order).decode())

    async def take_orders(self) -> list[ResizeOrder]:
        take = ("LRANGE", self._ORDERS, 0, -1), ("DEL", self._ORDERS)
        orders, _ = await self._store.even_if_full(*take)
        return [msgspec.json.decode(data, type=ResizeOrder) for data in orders]

    async def worker_addresses(self) -> list[str]:
        return await self._store.worker_addresses()


class FolderScalingStore:
    """For `up` without Redis, in a private folder. It needs no lease: its readers die with `up`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @classmethod
    def inherited(cls) -> Self | None:
        folder = os.environ.get(FOLDER_VARIABLE)
        return cls(Path(folder)) if folder else None

    async def publish(self, report: ControllerReport) -> bool:
        self._write("report", msgspec.json.encode(report))
        return True

    async def retire(self, controller_id: str) -> None:
        (self._folder / "report").unlink(missing_ok=True)

    async def read(self) -> ControllerReport | None:
        data = self._read("report")
        return msgspec.json.decode(data, type=ControllerReport) if data else None

    async def submit(self, order: ResizeOrder) -> None:
        self._write(f"{order.id}.order", msgspec.json.encode(order))

    async def withdraw(self, order: ResizeOrder) -> None:
        (self._folder / f"{order.id}.order").unlink(missing_ok=True)

    async def take_orders(self) -> list[ResizeOrder]:
        orders = []
        for file in sorted(self._folder.glob("*.order")):
            if data := self._read(file.name):
                orders.append(msgspec.json.decode(data, type=ResizeOrder))
            file.unlink(missing_ok=True)
        return orders

    async def worker_addresses(self) -> list[str]:
        return self._read("workers").decode().split()

    def list_workers(self, addresses: list[str]) -> None:
        self._write("workers", " ".join(addresses).encode())

    def _read(self, name: str) -> bytes:
        try:
            return (self._folder / name).read_bytes()
        except FileNotFoundError:
            return b""

    def _write(self, name: str, data: bytes) -> None:
        draft = self._folder / f"{name}.draft"
        try:
            draft.write_bytes(data)
            draft.replace(self._folder / name)
        except OSError as error:
            raise StoreError(f"cannot write in {self._folder}: {error.strerror}") from error
