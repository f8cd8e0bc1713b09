"""A pytest plugin that hands out groups of tests from both ends of xdist's queue.

Tests that wait for services are at the front and tests that only compute are at the back, so the
second kind runs in the pauses of the first. xdist has no public way to choose a worker's next
group. This is the only file that uses its internals, and pyproject.toml holds it to one minor
version.
"""

import pytest
from xdist.scheduler import LoadGroupScheduling


class _FromBothEnds(LoadGroupScheduling):
    """The first worker takes its groups from the back, and the others from the front."""

    def _assign_work_unit(self, node):
        if node.gateway.id == "gw0":
            self.workqueue.move_to_end(next(reversed(self.workqueue)), last=False)
        super()._assign_work_unit(node)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    return _FromBothEnds(config, log) if config.getvalue("dist") == "loadgroup" else None
