"""Tests that run one after another in one process: those of a file, or of a shared cluster.

An idle service takes about 1% of a core. If each process kept its own copy of every shared cluster
to the end, that would be a quarter of the suite's time.
"""

import pytest

SHARED_CLUSTERS = ("pools", "smol")
ENDS_ITS_GROUP = pytest.StashKey[bool]()


def group_of(item):
    if mark := item.get_closest_marker("xdist_group"):
        return mark.args[0]
    shared = (name for name in SHARED_CLUSTERS if name in item.fixturenames)
    return next(shared, item.nodeid.partition("::")[0])
