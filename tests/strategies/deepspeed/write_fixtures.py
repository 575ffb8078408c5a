"""Lets real DeepSpeed write tests/support/fixtures/deepspeed on two CPU ranks: its losses, and checkpoint folders.

pip install deepspeed && python tests/strategies/deepspeed/write_fixtures.py
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

os.environ.update(DS_ACCELERATOR="cpu", GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
sys.path.insert(0, str(Path(__file__).parents[2]))

import deepspeed
import lightning
import torch
import torch.distributed as dist
from deepspeed.runtime import lr_schedules
from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DeepSpeedStrategy
from safetensors.torch import save_file
from torch.utils.data import DataLoader

from support.models import deepspeed as models

FIXTURES = Path(__file__).parents[2] / "support" / "fixtures" / "deepspeed"


def this_ranks_batches(samples):
    return samples.split(models.MICRO_BATCH)[dist.get_rank() :: models.RANKS]


def of_all_ranks(losses):
    by_rank = [None] * models.RANKS
    dist.all_gather_object(by_rank, losses)
    return by_rank


def train(name, stage, **sections):
    config = json.loads((FIXTURES / "ds_config.json").read_text()) | sections
    config["zero_optimization"]["stage"] = stage
    network = models.Network()
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    engine, *_ = deepspeed.initialize(model=network, model_parameters=trained, config=config)
    losses = []
    for batch in this_ranks_batches(models.tokens()):
        loss = engine(batch)
        losses.append(loss.item())
        engine.backward(loss)
        engine.step()
        if len(losses) == 2 * models.SAVED_AFTER:
            engine.save_checkpoint(FIXTURES / name)
            if stage == 0 and dist.get_rank() == 0:
                save_weights(name, network.state_dict())
    return of_all_ranks(losses)


class OnCPU(DeepSpeedStrategy):
    """Lightning's strategy insists on CUDA."""

    def setup_environment(self):
        self.set_world_ranks()

    @property
    def root_device(self):
        return torch.device("cpu", 0)


class Module(lightning.LightningModule):
    def __init__(self, label="tiny"):
        super().__init__()
        self.save_hyperparameters()
        self.network = models.Network()
        self.losses = []

    def training_step(self, batch, batch_idx):
        loss = self.network(batch)
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self):
        optimizer = models.two_groups(self)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class Saver(lightning.pytorch.callbacks.ModelCheckpoint):
    def state_dict(self):
        return {}  # It would name this machine's folders.


def train_with_lightning(name, stage):
    """Three epochs, with a checkpoint after the second."""
    saver = Saver(FIXTURES, name.removesuffix(".ckpt"), every_n_epochs=2)
    sizes = {"allgather_bucket_size": 1000, "reduce_bucket_size": 1000, "overlap_comm": False}
    strategy = OnCPU(stage=stage, logging_batch_size_per_gpu=models.MICRO_BATCH, **sizes)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=models.RANKS,
        strategy=strategy,
        plugins=TorchElasticEnvironment(),
        max_epochs=3,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
        use_distributed_sampler=False,
    )
    module = Module("saved")
    trainer.fit(module, DataLoader(this_ranks_batches(models.tokens(2)), batch_size=None))
    return of_all_ranks(module.losses)


def rates(name, arguments):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.3)
    scheduler = getattr(lr_schedules, name)(optimizer, **arguments)
    return [(optimizer.param_groups[0]["lr"], scheduler.step())[0] for _ in range(12)]


def loss_scales(section):
    scaler = LossScaler(section.get("loss_scale", 1))
    if "loss_scale" not in section:
        scaler = DynamicLossScaler(
            2 ** section["initial_scale_power"],
            section["loss_scale_window"],
            section.get("min_loss_scale", 1),
            section["hysteresis"],
            section.get("consecutive_hysteresis", False),
            raise_error_at_min_scale=False,
        )
    return [(scaler.update_scale(overflow), scaler.cur_scale)[1] for overflow in models.OVERFLOWS]


def save_weights(name, weights):
    save_file({key: tensor.detach().clone() for key, tensor in weights.items()}, FIXTURES / f"{name}.safetensors")


def run(rank, store):
    size = str(models.RANKS)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled first.
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=models.RANKS)
    deepspeed.init_distributed("gloo")
    losses = {f"stage_{stage}": train(f"stage_{stage}", stage) for stage in range(4)}
    losses["stage_2_bf16"] = train("stage_2_bf16", 2, bf16={"enabled": True})
    for stage in (2, 3):
        losses[f"lightning_{stage}.ckpt"] = train_with_lightning(f"lightning_{stage}.ckpt", stage)
    if rank > 0:
        return
    for script in FIXTURES.glob("*/*.py"):
        script.unlink()
    for name in losses.keys() - {"stage_0"}:
        save_weights(name, get_fp32_state_dict_from_zero_checkpoint(FIXTURES / name))
    results = {
        "versions": {package.__name__: package.__version__ for package in (deepspeed, lightning, torch)},
        "losses": losses,
        "rates": [rates(*schedule) for schedule in models.SCHEDULES],
        "loss_scales": [loss_scales(section) for section in models.LOSS_SCALES],
    }
    (FIXTURES / "results.json").write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    for folder in filter(Path.is_dir, FIXTURES.iterdir()):
        shutil.rmtree(folder)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(run, (f"{folder}/store",), models.RANKS, start_method="fork")
