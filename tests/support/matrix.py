"""The strategy matrix. A new strategy joins every test that uses it by adding its name here."""

from typing import NamedTuple

import pytest
import torch

import fulmen as L
from support.ranks import run_ranks

DISTRIBUTED = ["ddp", "zero1", "zero2", "fsdp"]
#: On one process. "disk" is offload to a folder with nothing kept loaded, so that every use goes through the file.
SINGLE = ["auto", "offload", "disk"]
#: On a CPU, offload to host memory changes little, so only the main comparisons ask for `EVERY` strategy.
EVERY = [*SINGLE, *DISTRIBUTED, "zero2_offload", "fsdp_offload"]
#: Tensor parallel. A setup's `world` counts the data ranks, and each of those is two processes.
TENSOR = ["tensor", "tensor_sharded"]


class Setup(NamedTuple):
    strategy: str
    world: int

    def __str__(self):
        return f"{self.strategy}-{self.world}"

    def trainer(self, **options):
        quiet = {
            "logger": False,
            "enable_checkpointing": any(
                isinstance(callback, L.callbacks.ModelCheckpoint) for callback in options.get("callbacks", [])
            ),
            "enable_progress_bar": False,
            "enable_model_summary": False,
            "num_sanity_val_steps": 0,
            "max_epochs": 1,
        }
        return L.Trainer(**{**self.hardware(), **quiet, **options})

    @property
    def processes(self):
        return self.world * (2 if self.strategy in TENSOR else 1)

    def hardware(self):
        strategy = self.strategy
        if strategy == "disk":
            strategy = L.strategies.OffloadStrategy(".", resident_blocks=0)
        elif strategy in TENSOR:
            from support.models.tensor_parallel import SplitsEveryLinear

            strategy = SplitsEveryLinear(tensor_parallel_size=2, sharded=strategy == "tensor_sharded")
        return {"accelerator": "cpu", "strategy": strategy, "devices": self.processes}

    def run(self, function, *args):
        """What `function(self, *args)` returns on each data rank."""
        if self.processes == 1:
            return [function(self, *args)]
        return run_ranks(self.processes, function, self, *args)[:: self.processes // self.world]


def setups(*worlds, strategies=None, thorough=()):
    """Runs a test under every strategy, on each of these numbers of processes.

    `thorough` names the setups, such as "zero1-2", that only `make test-all` runs.
    """
    names = ["auto", "disk", *DISTRIBUTED] if strategies is None else dict.fromkeys(["auto", *strategies])
    chosen = [Setup(name, world) for world in worlds for name in names if _runs_on(name, world)]
    assert set(thorough) <= set(map(str, chosen))
    if 2 in worlds and strategies is None and not thorough:
        # zero1 shares nearly all its code with zero2, and each strategy runs once.
        thorough = ["zero1-2", *(["zero2-3", "fsdp-2"] if 3 in worlds else [])]
    if 2 in worlds and strategies is None:
        # A third rank matters most where gradients or weights are sharded.
        thorough = [*thorough, "ddp-3", "zero1-3"]
    thorough = [*thorough, "tensor-2", "tensor_sharded-2"]
    marked = [pytest.param(setup, marks=pytest.mark.thorough) if str(setup) in thorough else setup for setup in chosen]
    return pytest.mark.parametrize("setup", marked, ids=str)


def _runs_on(name, world):
    if name in TENSOR:  # on 2 processes, and on 2 x 2
        return world == 2 or (world == 1 and name == "tensor")
    return (name in SINGLE) == (world == 1)


def weights(trainer):
    """The whole weights, read back through a checkpoint, as a user would under any strategy."""
    trainer.save_checkpoint("weights.ckpt", weights_only=True)
    state = L.load_checkpoint("weights.ckpt")["state_dict"]
    trainer.strategy.barrier()
    return dict(state)


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_dtype=False)


class Rows(L.loggers.Logger):
    """A logger that keeps its rows."""

    name, version = "rows", 0

    def __init__(self):
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append({"step": step, **metrics})

    def log_hyperparams(self, params):
        self.hparams = params

    def column(self, name):
        return [row[name] for row in self.rows if name in row]
