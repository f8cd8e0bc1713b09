import atexit
import contextlib
import gc
import os

import pytest
from hypothesis import settings

from tests.support.groups import ENDS_ITS_GROUP, group_of
from tests.support.scheduling import pytest_xdist_make_scheduler  # noqa: F401
from tests.support.tiers import derived_marks, without_cluster

# Triton's kernels run on the CPU in tests. It reads this as it is imported, which torch may do.
os.environ["TRITON_INTERPRET"] = "1"
# Else torch's idle threads spin on cores that other tests need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")

# Slow folders are at the ends, so that quick ones are left for last and all workers end together.
_WAITING_FOLDERS = ("ranks", "cluster", "deploy", "observability")
_COMPUTING_FOLDERS = ("grammar", "simulation", "models", "kernels")


@pytest.hookimpl(tryfirst=True)  # Before `-m` and xdist read the marks.
def pytest_collection_modifyitems(items):
    order = [*_WAITING_FOLDERS, None, *_COMPUTING_FOLDERS]

    def place(item):
        folder = item.path.parent.name
        return order.index(folder if folder in order else None), group_of(item)

    items.sort(key=place)
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))
        for mark in derived_marks(item):
            item.add_marker(mark)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item, nextitem):
    item.stash[ENDS_ITS_GROUP] = nextitem is None or group_of(nextitem) != group_of(item)
    with contextlib.nullcontext() if item.get_closest_marker("cluster") else without_cluster():
        return (yield)


def pytest_collection_finish():
    # Or else every full collection would go through all of torch and transformers.
    gc.freeze()
    atexit.register(gc.unfreeze)  # Or else Triton's bindings report leaks.


def pytest_configure(config):
    gc.set_threshold(50_000)
    # The interpreter computes in numpy, which remarks on the infinities that kernels rely on.
    config.addinivalue_line("filterwarnings", "ignore::RuntimeWarning:triton.runtime.interpreter")
