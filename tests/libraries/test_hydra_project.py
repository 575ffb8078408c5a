"""A Hydra project that was written for Lightning and DeepSpeed, under `fulmen run`."""

import csv
import shutil
from pathlib import Path

import pytest
import torch


@pytest.mark.thorough
@pytest.mark.timeout(500)
def test_it_trains_on_two_processes_stops_and_resumes(start):
    pytest.importorskip("hydra")
    shutil.copytree(Path(__file__).with_name("hydra_project"), ".", dirs_exist_ok=True)

    def run(*overrides, **environment):
        """The output, and the one folder that Hydra made for the run."""
        before = set(Path().glob("runs/*"))
        job = start("-m", "fulmen", "run", "train.py", *overrides, **environment)
        output = job.finish(succeeds=not environment)
        assert job.process.returncode == (143 if environment else 0), output
        (folder,) = set(Path().glob("runs/*")) - before
        return output, folder

    output, whole = run()
    assert "┃ Name" in output and "net.2" in output
    with (whole / "csv/version_0/metrics.csv").open() as file:
        losses = [float(row["val/loss"]) for row in csv.DictReader(file) if row["val/loss"]]
    assert len(losses) == 3 and losses == sorted(losses, reverse=True)

    _, stopped = run(STOP_AT=5)
    assert not (stopped / "result.pt").exists()
    _, resumed = run(f"ckpt_path={stopped}/checkpoints/last.ckpt")
    expected = torch.load(whole / "result.pt")
    assert expected[0] == 12
    torch.testing.assert_close(torch.load(resumed / "result.pt"), expected, rtol=0, atol=0)
