"""Tenants, as --tenant gives them: `name=search key=sk-1 weight=3 tokens_per_min=90000`.

No error here repeats any of that text, since a slip could put a key anywhere in it.
"""

from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

DEFAULT_TENANT = "default"
"""Every client, where no key is needed."""
ADMIN_TENANT = "admin"

_Limit = Annotated[int, Meta(ge=1, le=2**53)] | None


class Tenant(Struct, frozen=True):
    """The holder of some keys. Its limits apply on each frontend."""

    name: Annotated[str, Meta(pattern=r"^[\w.@-]{1,64}$")]
    weight: Annotated[float, Meta(ge=0.001, le=1000)] = 1.0
    requests_per_min: _Limit = None
    tokens_per_min: _Limit = None
    """Of prompts and answers together."""
    max_pending: _Limit = None
    """The most choices at once."""


def tenants_by_key(entries: Sequence[str], plain_keys: Sequence[str] = ()) -> dict[str, Tenant]:
    """May raise ValueError. A plain key that no entry names is a tenant too: key-1, key-2..."""
    found: dict[str, Tenant] = {}
    for number, entry in enumerate(entries, 1):
        try:
            tenant, keys = _parse(entry)
            if any(other.name == tenant.name for other in found.values()):
                raise ValueError("an earlier one has its name. For several keys, repeat key=")
            if not found.keys().isdisjoint(keys):
                raise ValueError("an earlier one has its key")
        except (ValueError, msgspec.ValidationError) as error:
            raise ValueError(f"tenant {number}: {error}") from None
        found |= dict.fromkeys(keys, tenant)
    return {key: Tenant(f"key-{number}") for number, key in enumerate(plain_keys, 1)} | found


def _parse(entry: str) -> tuple[Tenant, list[str]]:
    fields: dict[str, Any] = {}
    keys, known = [], ("key", *Tenant.__struct_fields__)
    for number, word in enumerate(entry.split(), 1):
        name, _, value = word.partition("=")
        if name not in known or not value:
            raise ValueError(f"word {number} is not FIELD=VALUE, with one of {', '.join(known)}")
        if name in fields:
            raise ValueError(f"it has {name} twice. Separate tenants with commas")
        if name == "key":
            keys.append(value)
        else:
            fields[name] = value
    if not keys or "name" not in fields:
        raise ValueError("it needs name= and key=, with spaces between its fields")
    return msgspec.convert(fields, Tenant, strict=False), keys
