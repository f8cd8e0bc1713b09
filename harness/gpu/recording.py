"""What stands in for a CUDA graph under Triton's interpreter.

As on a GPU, a replay runs none of the Python that was captured. It repeats the same torch ops and
kernel launches, on the same memory and with the same numbers. So a value that was baked in gives a
wrong result, and whatever a capture forbids raises `NotCapturable`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

from kvrelay.kernels.triton.stream import Stream

_HOST_COPIES = {"numpy", "tolist", "cpu", "__array__", "tensor", "as_tensor"}
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class NotCapturable(RuntimeError):
    pass


class Recording:
    def __init__(self, work: Callable[[], object]) -> None:
        """Kernels are only noted, as on a GPU. Torch's ops also run, to give their results."""
        self.replays = 0
        self._calls: list[Callable[[], object]] = []
        launch = InterpretedFunction.run

        def note_launch(*arguments: Any, **options: Any) -> None:
            self._calls.append(partial(launch, *arguments, **options))

        def refuse(*arguments: object) -> None:
            raise NotCapturable("a transfer, whose staging memory a replay would not own")

        with (
            patch.object(InterpretedFunction, "run", note_launch),
            patch.multiple(Stream, write=refuse, receive=refuse),
            _NoHostMemory(),
            _NoteOps(self._calls),
        ):
            work()

    def __call__(self) -> None:
        self.replays += 1
        for call in self._calls:
            call()


@contextmanager
def recorded_graphs() -> Iterator[list[Recording]]:
    """Within this, a capture on the CPU makes a `Recording`. The list gets each of them."""
    recordings: list[Recording] = []

    def capture(stream: Stream, work: Callable[[], object]) -> Recording:
        recordings.append(Recording(work))
        return recordings[-1]

    with patch.object(Stream, "capture", capture):
        yield recordings


class _NoHostMemory(TorchFunctionMode):
    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(op, "__name__", "") in _HOST_COPIES:
            raise NotCapturable(f"{op.__name__} copies between the host and the device")
        return op(*args, **(kwargs or {}))


class _NoteOps(TorchDispatchMode):
    def __init__(self, calls: list[Callable[[], object]]) -> None:
        super().__init__()
        self._calls = calls

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _WAITING_TAGS.intersection(op.tags):
            raise NotCapturable(f"{op} waits for the device")
        call = partial(op, *args, **(kwargs or {}))
        results = call()
        if not op.is_view:
            self._calls.append(partial(_repeat, call, tree_leaves(results)))
        return results


def _repeat(call: Callable[[], object], results: list[Any]) -> None:
    """Run an op again, and put what it gives where it did the first time."""
    for first, again in zip(results, tree_leaves(call()), strict=True):
        if isinstance(first, torch.Tensor):
            first.copy_(again)
        elif isinstance(again, torch.ScriptObject):  # A sum across ranks.
            again.wait()
