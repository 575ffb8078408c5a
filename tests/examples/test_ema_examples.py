"""A few steps of the examples that use EMA."""

import runpy
import struct
import sys
import zlib
from pathlib import Path

import pytest
import torch

import fulmen as L
from support.matrix import setups
from support.paths import EXAMPLES

SMALL = ["--width=4", "--batch-size=8"]


@pytest.fixture(autouse=True)
def undo_what_an_example_sets(monkeypatch):
    monkeypatch.setattr(sys, "argv", sys.argv)
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")


def run(setup, name, *arguments):
    sys.argv = [name, "--accelerator=cpu", f"--devices={setup.world}", f"--strategy={setup.strategy}", *arguments]
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def outcome(version=0):
    """The EMA's state, once the picture has proved to be a whole PNG of 10 x 6 digits."""
    folder = Path(f"lightning_logs/version_{version}")
    picture = (folder / "digits.png").read_bytes()
    assert picture.startswith(b"\x89PNG") and struct.unpack(">II", picture[16:24]) == (400, 240)
    assert len(zlib.decompress(picture[41:-16])) == 401 * 240
    return L.load_checkpoint(folder / "final.ckpt")["callbacks"]["EMA[ema]"]


@setups(2, strategies=["ddp", "zero2", "fsdp"], thorough=["ddp-2", "zero2-2"])
def test_the_cascade_runs_by_the_flag_alone(setup):
    setup.run(run, "cascade_diffusion.py", *SMALL, "--max-steps=3")
    assert outcome()["counts"] == {"base": 2, "upsampler": 1}


@setups(1, strategies=["auto"])
def test_the_cascade_trains_one_net_after_the_other(setup):
    run(setup, "cascade_diffusion.py", *SMALL, "--max-steps=2", "--unet=1")
    resume = "--resume=lightning_logs/version_0/final.ckpt"
    run(setup, "cascade_diffusion.py", *SMALL, "--max-steps=3", "--unet=2", resume)
    first, second = outcome(0), outcome(1)
    assert (first["counts"], second["counts"]) == ({"base": 2, "upsampler": 0}, {"base": 2, "upsampler": 3})
    for name, average in first["parameters"].items():
        assert torch.equal(average, second["parameters"][name]) == name.startswith("base.")


@pytest.mark.filterwarnings("ignore:.*badly")
@setups(1, 2, strategies=["fsdp"], thorough=["fsdp-2"])
def test_the_cascade_sweeps_widths(setup):
    setup.run(run, "cascade_diffusion.py", *SMALL, "--max-steps=4", "--sweep=snapshots")
    assert Path("lightning_logs/version_0/widths.png").read_bytes().startswith(b"\x89PNG")
    assert sorted(path.name for path in Path("snapshots").glob("*/*step*")) == [
        "base-step-00000002",
        "upsampler-step-00000002",
    ]


@setups(2, strategies=["fsdp"])
def test_the_gan_averages_its_generator_only(setup):
    setup.run(run, "gan.py", "--max-steps=6")
    state = outcome()
    assert state["counts"] == {"generator": 3}
    assert {name.split(".")[0] for name in state["parameters"]} == {"generator"}
