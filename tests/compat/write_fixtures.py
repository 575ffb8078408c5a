"""The script that wrote fixtures/, with commit 20ea10d. It is kept as a record, and is NEVER run again.

Files from a later version would prove nothing about those that users have. Some objects make their folder absolute;
those that the tests would write through are given a relative one here, which is the only use of undocumented names.
"""

import inspect
import json
import os
import pickle
import pkgutil
import shutil
import subprocess
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
from compat_models import (
    FIXTURES,
    QUIET,
    Block,
    Head,
    Net,
    Rows,
    Writer,
    counting_hook,
    fabric_epoch,
    fabric_run,
    loader,
    long_run,
    new_trainer,
    outcome,
    sharded_run,
    weights,
)
from compat_signatures import parameters
from compat_strategies import Recording, observed_run

import fulmen as L
from fulmen import callbacks, loggers, strategies
from fulmen.cli import LightningCLI

CONFIG = """
seed_everything: 7
model: {class_path: compat_models.Net, init_args: {width: 4, dropout: 0.25}}
data: {class_path: compat_models.Rows, init_args: {batch_size: 8}}
optimizer: {class_path: torch.optim.SGD, init_args: {lr: 1e-2, momentum: 0.5}}
lr_scheduler: {class_path: torch.optim.lr_scheduler.ExponentialLR, init_args: {gamma: 0.5}}
trainer:
  accelerator: cpu
  devices: 1
  max_epochs: 2
  gradient_clip_val: 0.5
  enable_progress_bar: false
  logger: {class_path: fulmen.loggers.CSVLogger, init_args: {save_dir: logs, name: cli}}
  strategy:
    class_path: fulmen.strategies.OffloadStrategy
    init_args: {resident_blocks: 2, activation_checkpointing_policy: [compat_models.Block]}
  callbacks:
    - {class_path: fulmen.callbacks.EMA, init_args: {decay: 0.8}}
    - {class_path: fulmen.callbacks.ModelCheckpoint, init_args: {monitor: val_loss, save_last: true}}
    - {class_path: fulmen.callbacks.EarlyStopping, init_args: {monitor: val_loss, patience: 5}}
"""


class SaveAt(L.Callback):
    def __init__(self, path, epoch, batch):
        self.path, self.place = path, (epoch, batch)

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) == self.place:
            trainer.save_checkpoint(self.path)


def dump(name, value):
    try:
        content = pickle.dumps(value, protocol=4)
        pickle.loads(content)
    except Exception as error:
        print(f"Cannot pickle {name}: {error!r}")
    else:
        (FIXTURES / "pickles" / f"{name}.pkl").write_bytes(content)


def relative(value, attribute, folder):
    setattr(value, attribute, folder)
    return value


def on_two_ranks():
    L.seed_everything(1)
    trainer = sharded_run(SaveAt("sharded.ckpt", 1, 1), strategy="fsdp", devices=2)
    expected = {"fsdp": outcome(trainer)}
    captures = [
        callbacks.SaveActivations("activations", ["blocks.1"], dtype=torch.float16),
        callbacks.SaveLogits("logits", labels=1),
    ]
    new_trainer(devices=2, callbacks=captures).predict(Net(), loader(count=10))

    recompute = {"activation_checkpointing_policy": {Block}, "timeout": timedelta(minutes=7)}
    for name, strategy in {
        "ddp": strategies.DDPStrategy(
            ddp_comm_hook=counting_hook, ddp_comm_state="state", bucket_cap_mb=1, broadcast_buffers=False, **recompute
        ),
        "zero1": strategies.ShardedStrategy(1, bucket_cap_mb=1, **recompute),
        "zero2": strategies.ShardedStrategy(cpu_offload=True, reduce_dtype=torch.bfloat16, **recompute),
        "masters": strategies.ShardedStrategy(master_weights=True, cpu_offload=True, **recompute),
        "fsdp": strategies.FSDPStrategy(
            auto_wrap_policy={Head}, sharding_strategy="SHARD_GRAD_OP", state_dict_type="full", **recompute
        ),
        "fsdpoffload": strategies.FSDPStrategy(cpu_offload=True, device_mesh=(1, 2), **recompute),
    }.items():
        if trainer.is_global_zero:
            dump(f"distributed_{name}_fresh", strategy)
        observed_run(strategy, name, devices=2, precision="bf16-true" if name == "masters" else None)
        if trainer.is_global_zero:
            dump(f"distributed_{name}_used", strategy)
    if trainer.is_global_zero:
        torch.save(expected, "two.pt")
        for name in "sharded.ckpt", "activations", "logits":
            shutil.copytree(name, FIXTURES / name)


def write_checkpoints():
    L.seed_everything(1)
    after_epoch = []

    class Note(L.Callback):
        def on_train_epoch_end(self, trainer, pl_module):
            after_epoch.append(outcome(trainer)["metrics"])

    trainer = long_run(SaveAt(FIXTURES / "mid_epoch.ckpt", 2, 4), Note())
    scores = {Path(path).name: float(score) for path, score in trainer.checkpoint_callback.best_k_models.items()}
    expected = {"long_run": outcome(trainer), "best_k_models": scores, "interrupted_epoch": after_epoch[2]}
    for name, path in ("file", FIXTURES / "mid_epoch.ckpt"), ("folder", FIXTURES / "sharded.ckpt"):
        expected[name] = {
            "weights": weights(Net.load_from_checkpoint(path)),
            "average": weights(Net.load_from_checkpoint(path, ema=True)),
        }
    captures = [callbacks.load_activations(FIXTURES / name) for name in ("activations", "logits")]
    expected["capture"] = {name: rows[name][:] for rows in captures for name in rows}
    L.seed_everything(1)
    expected["fabric"], _ = fabric_run(save_to=FIXTURES / "fabric.ckpt")

    Path("run.yaml").write_text(CONFIG)
    expected["cli"] = outcome(LightningCLI(args=["fit", "--config", "run.yaml"]).trainer)
    shutil.copy("logs/cli/version_0/config.yaml", FIXTURES / "config.yaml")
    return expected


def new_callbacks():
    best = callbacks.ModelCheckpoint(filename="{epoch}", monitor="epoch", mode="max", save_top_k=2, save_last=True)
    activations = callbacks.SaveActivations("activations", ["blocks.*"], stages=["predict"], dtype=torch.float16)
    logits = callbacks.SaveLogits("logits", key="scores", stages=["predict"], labels=1)
    return {
        "ema": callbacks.EMA(0.8, name="slow", evaluate=False),
        "ema_parts": callbacks.EMA(0.8, modules=["stem", "head"], name="parts"),
        "weight_averaging": callbacks.WeightAveraging(),
        "ema_weight_averaging": callbacks.EMAWeightAveraging(decay=0.5),
        "model_checkpoint": relative(best, "dirpath", "kept"),
        "early_stopping": callbacks.EarlyStopping("val_loss", min_delta=10.0, patience=1),
        "progress_bar": callbacks.TQDMProgressBar(refresh_rate=2, leave=True),
        "model_summary": callbacks.ModelSummary(max_depth=2),
        "lr_monitor": callbacks.LearningRateMonitor("epoch", log_momentum=True),
        "throughput": callbacks.ThroughputMonitor(window_size=4, separator="|"),
        "writer": Writer("epoch"),
        "activations": relative(activations, "dirpath", Path("activations")),
        "logits": relative(logits, "dirpath", Path("logits")),
    }


def write_pickles():
    dump("module_fresh", Net(width=4, lr=0.05))
    dump("datamodule", Rows(batch_size=8))
    for name, callback in new_callbacks().items():
        dump(f"{name}_fresh", callback)
        model = Net()
        switches = {"enable_checkpointing": "checkpoint" in name, "enable_progress_bar": "bar" in name}
        trainer = new_trainer(
            max_epochs=5 if name == "early_stopping" else 2,
            callbacks=[callback],
            logger=loggers.CSVLogger("other"),
            log_every_n_steps=1,
            enable_model_summary="summary" in name,
            **switches,
        )
        trainer.fit(model, loader(), loader())
        if name in ("writer", "activations", "logits"):
            trainer.predict(model, loader(count=2))
        dump(f"{name}_used", callback)
        if name == "ema":
            dump("module_used", model)

    for name, logger in {
        "csv": loggers.CSVLogger("logs", name="table", prefix="run"),
        "tensorboard": loggers.TensorBoardLogger("logs", name="board", version="first", prefix="run", sub_dir="sub"),
    }.items():
        dump(f"{name}_fresh", logger)
        new_trainer(logger=logger).fit(Net(), loader())
        dump(f"{name}_used", logger)
    dump("wandb_fresh", loggers.WandbLogger("first", "logs", project="birds", id="abc123", offline=True))

    for name, strategy in {
        "single": strategies.Strategy("cpu", activation_checkpointing_policy={Block}),
        "offload": strategies.OffloadStrategy(blocks={Block}, resident_blocks=2, micro_batches=2),
        "disk": relative(strategies.OffloadStrategy("scratch", offload_activations=True), "folder", Path("scratch")),
    }.items():
        dump(f"{name}_fresh", strategy)
        observed_run(strategy, name)
        dump(f"{name}_used", strategy)

    settings = {"max_epochs": 2, "accumulate_grad_batches": 2, "gradient_clip_val": 0.5, "precision": "64-true"}
    defaults = {"accelerator": "cpu", "devices": 1, "default_root_dir": "root"}
    dump("trainer_fresh", L.Trainer(callbacks=[callbacks.EMA(0.8)], **defaults, **settings))
    trainer = L.Trainer(callbacks=[callbacks.EMA(0.8)], default_root_dir="root", **QUIET, **settings)
    trainer.fit(Net(), loader(), loader())
    dump("trainer_used", trainer)
    trainer = new_trainer(precision="16-mixed", default_root_dir="root")
    trainer.fit(Net(), loader())
    dump("trainer_scaled", trainer)
    dump("trainer_trial", L.Trainer(fast_dev_run=2, **defaults))

    fabric = L.Fabric(accelerator="cpu", devices=1, precision="64-true", loggers=loggers.CSVLogger("logs", "fabric"))
    dump("fabric_fresh", fabric)
    fabric_epoch(fabric)
    dump("fabric_used", fabric)


def write_signatures():
    documents = "".join(path.read_text() for path in (Path(__file__).parents[2] / "docs").glob("*.md"))
    paths = [f"fulmen:{name}" for name in L.__all__ if callable(getattr(L, name)) and "Lightning" not in name]
    paths += [f"{package.__name__}:{name}" for package in (callbacks, loggers, strategies) for name in package.__all__]
    paths += ["fulmen.strategies.distributed:DistributedStrategy", "fulmen.cli:LightningCLI"]
    paths += ["fulmen.cli:instantiate_class", "fulmen.cli:ReduceLROnPlateau", "fulmen.cli:SaveConfigCallback"]
    paths += [f"fulmen.utilities:rank_zero_{name}" for name in ("only", "info", "warn")]
    paths.remove("fulmen.callbacks:Callback")
    of_strategy = {*vars(Recording), "gather", "broadcast", "barrier", "reduce_boolean_decision"}
    for path in list(paths):
        kind = pkgutil.resolve_name(path)
        if not inspect.isclass(kind) or (issubclass(kind, strategies.Strategy) and kind is not strategies.Strategy):
            continue
        for name, member in inspect.getmembers(kind, inspect.isroutine):
            is_hook = path.startswith("fulmen.callbacks") and hasattr(L.Callback, name)
            is_documented = any(f"{before}{name}{after}" in documents for before in "`." for after in "`(")
            if kind is strategies.Strategy:
                is_documented = name in of_strategy
            is_own = hasattr(kind, name) and str(getattr(member, "__module__", "")).startswith("fulmen")
            if name[0] != "_" and is_own and (is_documented or kind is L.Callback) and not is_hook:
                paths.append(f"{path}.{name}")
    lines = []
    for path in sorted(paths):
        if path in ("fulmen:Module", "fulmen:DataModule", "fulmen:Callback", "fulmen.loggers:Logger"):
            continue
        rows = [row for row in parameters(path) if row[1] != "INHERITED" and row[0] != "unknown"]
        lines.append(f"{json.dumps(path)}: {json.dumps(rows)}")
    (FIXTURES / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    if "TWO_RANKS" in os.environ:
        on_two_ranks()
    else:
        (FIXTURES / "pickles").mkdir(parents=True)  # fails, since the fixtures exist
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            subprocess.run([sys.executable, __file__], env={**os.environ, "TWO_RANKS": "1"}, check=True, timeout=120)
            torch.save({**torch.load("two.pt"), **write_checkpoints()}, FIXTURES / "expected.pt")
            write_pickles()
            write_signatures()
