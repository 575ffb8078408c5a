"""Plugins and profilers by Lightning's class paths, in a YAML config."""

from pathlib import Path

import pytest

from fulmen.cli import LightningCLI
from support.sharding import Net

CONFIG = """
trainer:
  accelerator: cpu
  plugins:
    - class_path: lightning.pytorch.plugins.environments.SLURMEnvironment
      init_args: {auto_requeue: false}
    - class_path: lightning.pytorch.plugins.io.AsyncCheckpointIO
  profiler:
    class_path: lightning.pytorch.profilers.PyTorchProfiler
    init_args: {filename: ops, record_shapes: true}
    dict_kwargs: {profile_memory: true}
"""


@pytest.mark.parametrize("arguments", [[], ["--trainer.profiler", "simple"]], ids=["class", "name"])
def test_class_paths(arguments):
    Path("config.yaml").write_text(CONFIG)
    trainer = LightningCLI(Net, run=False, args=["--config", "config.yaml", *arguments]).trainer
    assert (trainer.strategy.cluster_environment.auto_requeue, trainer.save_in_background) == (False, True)
    built = type(trainer.profiler).__name__, trainer.profiler.filename
    assert built == (("SimpleProfiler", None) if arguments else ("PyTorchProfiler", "ops"))
