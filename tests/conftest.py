import gc
import os

from hypothesis import settings

# Triton's kernels run on the CPU in tests. It reads this as it is imported, which torch may do.
os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")

_SLOWEST_FOLDERS = ("ranks", "cluster", "deploy", "kernels", "observability")


def pytest_collection_modifyitems(items):
    """The slow files go first, so that the processes which share them finish together."""
    order = {folder: place for place, folder in enumerate(_SLOWEST_FOLDERS)}
    items.sort(key=lambda item: order.get(item.path.parent.name, len(order)))


def pytest_collection_finish():
    # Or else every full collection would go through all of torch and transformers.
    gc.freeze()


def pytest_configure(config):
    gc.set_threshold(50_000)
    # The interpreter computes in numpy, which remarks on the infinities that kernels rely on.
    config.addinivalue_line("filterwarnings", "ignore::RuntimeWarning:triton.runtime.interpreter")
