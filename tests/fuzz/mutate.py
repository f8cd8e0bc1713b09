"""Seeded damage to JSON values and to bytes."""

import copy

ODD_VALUES = [
    *(None, True, False, 0, 1, 2, 3, -1, 20, 129, 2**31 - 1, 2**31, 2**63, -(2**63), 2**64 - 1),
    *(0.5, -0.0, 2.0, 1e-320, 1e308, -1e308),
    *("", " ", "a", "\0", "é🙂", "\U0010ffff", "\n\r", "{", "(", "*", "#", "../a", "1", "a" * 300),
    *("<|im_end|>", "<think>", "null", '{"a":1}', "#/properties/a", "object", "none", "auto"),
    *([], [[]], [None], [0], [-1], [""], ["a", 1], [{}], {}, {"": None}, {"type": []}, {"1": 1}),
]
_ODD_BYTES = [b"", b"\0", b"\xff", b"\xef\xbb\xbf", b'"', b"\\", b"\\ud83d", b"NaN", b"[" * 2000]
_ODD_BYTES += [b"1e999", b"9" * 30, b"9" * 5000, b",", b"}", b"\xdd\xff\xff\xff\xff"]


def _places(value):
    """Each (container, key) at any depth."""
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _places(value[key])


def mutated(value, rng, donors=()):
    """A copy of an object or array with a few changes. Parts of `donors` may be grafted in."""
    value = copy.deepcopy(value)
    for _ in range(rng.choice((1, 1, 1, 2, 4))):
        if not (places := list(_places(value))):
            break
        (parent, key), dice = rng.choice(places), rng.random()
        donor, donors_key = rng.choice(list(_places(rng.choice([value, *donors]))))
        graft = copy.deepcopy(donor[donors_key])
        if dice < 0.55:
            parent[key] = copy.deepcopy(rng.choice(ODD_VALUES))
        elif dice < 0.7:
            del parent[key]
        elif dice < 0.8:
            parent[key] = graft
        elif isinstance(parent, list):
            parent.insert(key, copy.deepcopy(parent[key]))
        else:
            parent[str(donors_key)] = graft
    return value


def damaged(data, rng):
    """One time in six, bytes are cut, changed or inserted."""
    if rng.randrange(6):
        return data
    at = rng.randrange(len(data))
    rest = data[at + rng.choice((0, 1, 4, len(data))) :]
    return data[:at] + rng.choice([*_ODD_BYTES, rng.randbytes(1)]) + rest
