"""What can be known about the images without building them."""

import json
import os
import subprocess

import pytest

from tests.deploy import image
from tests.deploy.tools import ROOT, run


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_an_image_runs_as_a_numeric_user_that_is_not_root(target):
    assert image.user(target) > 0


def test_whatever_the_dockerfile_copies_exists_and_is_in_the_build_context():
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    admitted = {line.removeprefix("!") for line in lines if line.startswith("!")}
    copied = {
        source
        for stage in image.STAGES
        for copy in image.instructions(stage, "COPY")
        if not copy.startswith("--from")
        for source in copy.split()[:-1]
        if not source.startswith("--")
    }
    assert copied == admitted
    assert all((ROOT / source).exists() for source in copied)


def test_actionlint_accepts_the_workflows():
    workflows = sorted((ROOT / ".github/workflows").iterdir())
    assert workflows
    run("actionlint", *workflows)


@pytest.fixture
def enter(tmp_path):
    """Runs the entry point on a node with four pretended GPUs, up to where kvrelay would start."""
    programs = {
        "nvidia-smi": r"printf 'GPU-%s\n' a ab c d",
        "kvrelay": """printf '["%s", "%s", "%s"]' "${CUDA_VISIBLE_DEVICES-}" "$(umask)" "$2" """,
    }
    for name, body in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)

    def enter(**env):
        env["PATH"] = os.pathsep.join([str(tmp_path), os.defpath])
        command = [ROOT / "deploy/entrypoint.sh", "--model", "two words"]
        return subprocess.run(command, env=env, capture_output=True, text=True)

    return enter


def test_the_entry_point_passes_arguments_on_and_lets_the_group_write(enter):
    assert json.loads(enter(NVIDIA_VISIBLE_DEVICES="GPU-c").stdout) == ["", "0002", "two words"]


def test_for_nvlink_a_pods_own_gpus_come_first_and_the_others_stay_visible(enter):
    result = enter(OWN_GPUS_FIRST="1", NVIDIA_VISIBLE_DEVICES="GPU-d,GPU-ab")
    assert json.loads(result.stdout)[0] == "GPU-d,GPU-ab,GPU-a,GPU-c"


@pytest.mark.parametrize("visible", ["", "all", "void", "0,1"])
def test_a_pod_that_cannot_tell_its_own_gpus_does_not_take_anothers(enter, visible):
    result = enter(OWN_GPUS_FIRST="1", NVIDIA_VISIBLE_DEVICES=visible)
    assert (result.returncode, result.stdout) == (1, "")
    assert "NVIDIA_VISIBLE_DEVICES" in result.stderr
