"""Workers on one host keep one copy of the packed weights."""

import gc
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from kvrelay.kernels.cpu import shared_weights
from kvrelay.kernels.cpu.shared_weights import SharedWeights
from kvrelay.loading.weights import CheckpointWeights
from tests.models.driving import generate, random_tokens, start

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return Path(shutil.copytree(tiny_llama, tmp_path / "model"))


def answer(runner):
    return generate(runner, random_tokens(30), 5)


def copy_of(runner):
    return os.fstat(runner.model.backend.shared._descriptor).st_ino


def test_a_second_worker_reads_no_matrix_and_outlives_the_first(folder, monkeypatch):
    first, private = start(folder), start(folder, private_weights=True)
    assert private.model.backend.shared is None
    read, names = CheckpointWeights.chunks, []
    monkeypatch.setattr(
        CheckpointWeights, "chunks", lambda w, n: names.append(n.name) or read(w, n)
    )
    second, copy = start(folder), copy_of(first)
    assert names and all("norm" in name for name in names)
    del first
    gc.collect()
    third = start(folder)
    assert copy_of(second) == copy_of(third) == copy
    assert second.model.fingerprint == third.model.fingerprint == private.model.fingerprint
    assert answer(second) == answer(third) == answer(private)


def test_workers_that_start_together_share(folder):
    with ThreadPoolExecutor(3) as pool:
        runners = list(pool.map(start, [folder] * 3))
    assert len({copy_of(runner) for runner in runners}) == 1


def test_other_weights_are_never_mistaken_for_the_copy(folder):
    options = ({}, {"exact_weights": True}, {"quantization": "int8"}, {"dtype": "float32"})
    runners = [start(folder, **each) for each in options]
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {UP: -tensors[UP]}, folder / "model.safetensors")
    runners.append(start(folder))
    assert len({copy_of(runner) for runner in runners}) == len(runners)
    assert answer(runners[-1]) == answer(start(folder, private_weights=True)) != answer(runners[0])


def test_another_process_finds_only_a_complete_copy_and_none_is_left_behind(tmp_path, monkeypatch):
    script = f"""
from kvrelay.kernels.cpu.shared_weights import SharedWeights
shared = SharedWeights({str(tmp_path)!r}, [100])
with shared.opened():
    shared.take(100)[:] = 7
    input("packed\\n")
    shared.publish(42)
input("published\\n")
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as neighbour:
        assert neighbour.stdout.readline() == "packed\n"
        monkeypatch.setattr(shared_weights, "_PATIENCE_S", 0.1)
        impatient = SharedWeights(str(tmp_path), [100])
        with impatient.opened():
            assert not impatient.complete and not impatient.take(100).any()

        neighbour.stdin.write("\n")
        assert neighbour.stdout.readline() == "published\n"
        found = SharedWeights(str(tmp_path), [100])
        neighbour.kill()
    with found.opened():
        assert found.digest == 42 and (found.take(100) == 7).all()
    del found
    assert not SharedWeights(str(tmp_path), [100]).complete


def test_a_worker_that_may_not_make_a_memory_file_keeps_its_own_copy(folder, monkeypatch, caplog):
    def refuse(*_):
        raise PermissionError("not permitted")

    monkeypatch.setattr(os, "memfd_create", refuse)
    assert answer(start(folder)) == answer(start(folder, private_weights=True))
    assert "keeps its own copy of the weights (not permitted)" in caplog.text
