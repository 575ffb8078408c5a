"""What a user installs: a wheel or a git URL, used far from this checkout and beside files with the folders' names."""

import os
import re
import shutil
import site
import subprocess
import sys
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support.paths import ROOT

PACKAGES = {"trainer": "fulmen", "strategies": "fulmen/strategies", "callbacks": "fulmen/callbacks"}

pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")


def run(*command, cwd=None):
    # Under a git hook, GIT_DIR would point the temporary repository's commands at this one.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("GIT_", "PYTHONPATH"))}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, encoding="utf-8", timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the working tree without what git ignores. The links in .src stay links, as in a clone."""
    folder = tmp_path_factory.mktemp("source")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file() or (ROOT / name).is_symlink():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    run("git", "init", cwd=folder)
    run("git", "add", ".", cwd=folder)
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    run("git", *identity, "commit", "-m", "Copy the working tree", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source)  # by way of the sdist
    [path] = folder.glob("*.whl")
    return path


def test_the_wheel_holds_every_source_file_under_one_name(source, wheel):
    expected = {
        f"{package}/{path.relative_to(source / folder).as_posix()}"
        for folder, package in PACKAGES.items()
        for path in (source / folder).rglob("*.py")
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected | {"fulmen/py.typed"}


def test_the_sdist_holds_no_link_and_no_second_copy_of_the_source(wheel):
    [path] = wheel.parent.glob("*.tar.gz")
    with tarfile.open(path) as archive:
        assert [member.name for member in archive if member.issym() or ".src" in member.name.split("/")] == []


@pytest.mark.parametrize(
    ("origin", "options"),
    [pytest.param("wheel", [], marks=pytest.mark.thorough), ("git", ["--devices=2", "--strategy=ddp"])],
)
def test_the_installed_package_runs_the_gpt_beside_a_users_own_files(source, wheel, tmp_path, origin, options):
    venv.create("environment", symlinks=os.name != "nt")
    python = tmp_path / "environment" / ("Scripts" if os.name == "nt" else "bin") / "python"
    packages = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip())
    # It borrows torch and the rest. The .pth files over there, an editable Fulmen among them, are not read.
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--ignore-installed"]
    run(python, "-m", "pip", "install", *offline, wheel if origin == "wheel" else f"git+{source.as_uri()}")

    project = tmp_path / "project"
    project.mkdir()
    for name in PACKAGES:
        (project / f"{name}.py").write_text("OWNER = 'user'\n")
    checks = f"""
import callbacks, strategies, trainer
assert callbacks.OWNER == strategies.OWNER == trainer.OWNER == "user"
assert Path(L.__file__).is_relative_to({str(packages)!r}), L.__file__
"""
    (project / "gpt.py").write_text((source / "examples/gpt.py").read_text("utf-8") + checks, "utf-8")
    small = ["--accelerator=cpu", "--max-steps=20", "--layers=1", "--width=32"]
    output = run(python, "gpt.py", *small, *options, cwd=project)

    [printed] = re.findall(r"Validation loss: (\S+)", output)
    [log] = (project / "lightning_logs").iterdir()
    curves = EventAccumulator(str(log)).Reload()
    assert [event.step for event in curves.Scalars("train_loss")] == [9, 19]
    assert curves.Scalars("val_loss")[-1].value == pytest.approx(float(printed), abs=1e-4)
    assert float(printed) < 4  # guessing among the text's hundred characters gives 4.6
