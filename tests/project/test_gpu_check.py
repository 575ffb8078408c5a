"""benchmarks/gpu_check.py in its CPU mode, so that it still works on the day that there is a GPU."""

import os
import runpy
import subprocess
import sys
import venv
import zlib
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from support.paths import ROOT


def gpu_check(python, *arguments):
    """The exit code, the rows of the table, and all that was printed."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [python, ROOT / "benchmarks" / "gpu_check.py", "--device", "cpu", *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8", timeout=230)
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in done.stdout.splitlines() if line[:2] == "| "]
    return done.returncode, rows[2:], done.stdout + done.stderr


@pytest.fixture
def bare_python():
    """An environment with torch, pytest, transformers and what they require, and nothing else."""
    venv.create("bare", symlinks=True)
    [packages] = Path("bare").glob("lib/python*/site-packages")
    wanted = ["torch", "pytest", "transformers"]
    for name in wanted:
        installed = distribution(name)
        for entry in {line.split(",")[0].split("/")[0] for line in installed.read_text("RECORD").splitlines()}:
            if entry != "__pycache__" and not (packages / entry).exists():
                (packages / entry).symlink_to(installed.locate_file(entry))
        needs = [Requirement(line) for line in installed.requires or []]
        wanted += {need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})} - set(wanted)
    return Path("bare/bin/python").absolute()


def test_it_needs_neither_fulmen_nor_its_dependencies_installed(bare_python):
    code, rows, output = gpu_check(bare_python, "--strategies", "auto")
    assert code == 0, output
    results = {(row[0], row[2]): row[-1] for row in rows}
    assert results["test_cuda.py", ""] == "2 passed"
    assert results["Lightning", ""] == "not run: not installed"
    assert results["Fulmen auto", "16-mixed"] == results["Plain loop", "16-mixed"]
    assert "replaced by benchmarks/stand_ins: isal, lightning_utilities" in output


@pytest.mark.thorough
def test_it_compares_with_lightning_on_several_devices():
    code, rows, output = gpu_check(sys.executable, "--strategies", "fsdp")
    assert code == 0, output
    losses = {row[0]: row[-1] for row in rows if row[1:3] == ["2", "32-true"]}
    assert losses == dict.fromkeys(["Plain loop", "Lightning", "Fulmen fsdp"], losses["Plain loop"])


@pytest.mark.thorough
def test_what_had_no_time_to_run_does_not_pass():
    code, rows, output = gpu_check(sys.executable, "--strategies", "auto", "--minutes", "0")
    assert (code, len(rows)) == (1, 5), output
    assert all(row[-1].endswith("not run: out of time") for row in rows)


@pytest.mark.parametrize("length", [0, 5, 2**20 + 3])
def test_the_stand_in_for_isal_combines_checksums(length):
    combine = runpy.run_path(str(ROOT / "benchmarks/stand_ins/isal/isal_zlib.py"))["crc32_combine"]
    first, second = b"first", os.urandom(length)
    assert combine(zlib.crc32(first), zlib.crc32(second), length) == zlib.crc32(first + second)
