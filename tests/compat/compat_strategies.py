"""A user's strategies, written against docs/architecture.md, and runs that show what a strategy does."""

from pathlib import Path

import torch
from compat_models import Block, Net, adam, loader, new_trainer, weights

import fulmen as L
from fulmen.callbacks import EMA, EMAWeightAveraging
from fulmen.strategies.distributed import DistributedStrategy

CLIP = 0.5
SET_UP = ["configure", "connect", "building", "setup_module", "setup_optimizers"]
UPDATE = ["run_step", "exchange", "backward", "finish_gradients", "clip_gradients", "optimizer_step", "step"]
#: Which run must call which methods, apart from those of the set-up and `teardown`.
CALLED = {
    "fit": {*UPDATE, "scale_gradients", "gradients", "sync_buffers", "local_parts", "updated_parameters"}
    | {"hold", "module_state", "optimizer_state"},
    "resume": {*UPDATE, "load_module_state", "load_optimizer_state", "hold"},
    "manual": {*UPDATE, "manual_backward", "sync_buffers", "local_parts", "share_parts"} - {"backward"},
}


class Recording:
    """Overrides each documented method, with exactly its released signature."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.recorded = []

    def configure(self, hardware, precision):
        self.recorded.append("configure")
        return super().configure(hardware, precision)

    def connect(self):
        self.recorded.append("connect")
        return super().connect()

    def building(self):
        self.recorded.append("building")
        return super().building()

    def setup_module(self, module):
        self.recorded.append("setup_module")
        self.cleanup.callback(self.recorded.append, "cleanup")
        return super().setup_module(module)

    def setup_optimizers(self, optimizers, manual):
        self.recorded.append("setup_optimizers")
        return super().setup_optimizers(optimizers, manual)

    def run_step(self, step, *args):
        self.recorded.append("run_step")
        return super().run_step(step, *args)

    def exchange(self, weight):
        self.recorded.append("exchange")
        return super().exchange(weight)

    def scale_gradients(self, factor):
        self.recorded.append("scale_gradients")
        return super().scale_gradients(factor)

    def backward(self, loss, scale, run, last):
        self.recorded.append("backward")
        return super().backward(loss, scale, run, last)

    def manual_backward(self, loss, run):
        self.recorded.append("manual_backward")
        return super().manual_backward(loss, run)

    def finish_gradients(self, optimizer):
        self.recorded.append("finish_gradients")
        return super().finish_gradients(optimizer)

    def gradients(self, *optimizers):
        self.recorded.append("gradients")
        return super().gradients(*optimizers)

    def clip_gradients(self, optimizer, limit, algorithm):
        self.recorded.append("clip_gradients")
        return super().clip_gradients(optimizer, limit, algorithm)

    def optimizer_step(self, optimizer, **options):
        self.recorded.append("optimizer_step")
        return super().optimizer_step(optimizer, **options)

    def step(self, optimizer, **options):
        self.recorded.append("step")
        return super().step(optimizer, **options)

    def sync_buffers(self):
        self.recorded.append("sync_buffers")
        return super().sync_buffers()

    def module_state(self):
        self.recorded.append("module_state")
        return super().module_state()

    def load_module_state(self, weights, strict):
        self.recorded.append("load_module_state")
        return super().load_module_state(weights, strict)

    def optimizer_state(self, optimizer):
        self.recorded.append("optimizer_state")
        return super().optimizer_state(optimizer)

    def load_optimizer_state(self, optimizer, saved):
        self.recorded.append("load_optimizer_state")
        return super().load_optimizer_state(optimizer, saved)

    def local_parts(self, parameters):
        self.recorded.append("local_parts")
        return super().local_parts(parameters)

    def hold(self, tensor):
        self.recorded.append("hold")
        return super().hold(tensor)

    def share_parts(self, parameters):
        self.recorded.append("share_parts")
        return super().share_parts(parameters)

    def updated_parameters(self, optimizer):
        self.recorded.append("updated_parameters")
        return super().updated_parameters(optimizer)

    def teardown(self, failed):
        self.recorded.append("teardown after a failure" if failed else "teardown")
        return super().teardown(failed)


class Averaging(DistributedStrategy):
    """Data parallelism from the contract alone."""

    def setup_module(self, module):
        super().setup_module(module)
        self.trained = list(module.parameters())

    def exchange(self, weight):
        return sum(self.gather(weight))

    def backward(self, loss, scale, run, last):
        super().backward(loss, scale, run, last)
        for parameter in self.trained if last else ():
            parameter.grad = self.mean(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)

    def mean(self, gradient):
        torch.distributed.all_reduce(gradient)
        return gradient / self.world_size


class AveragingByReduce(Averaging):
    """The same through the strategy's own `reduce`, to which a rank without a batch must contribute too."""

    def exchange(self, weight):
        return self.reduce(torch.tensor(float(weight)), "sum").item()

    def mean(self, gradient):
        return self.reduce(gradient, "mean")


class Manual(Net):
    def __init__(self):
        super().__init__()
        self.hparams.lr, self.hparams.dropout, self.automatic_optimization = 0.02, 0.0, False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch))
        self.clip_gradients(optimizer, CLIP, "norm")
        optimizer.step()

    def configure_optimizers(self):
        return adam(self)


def recorded_runs(base, devices):
    """For each run in `CALLED`, the calls and the weights. An automatic update has 16 samples, a manual one 8."""
    kind, path, results = type("Recorder", (Recording, base), {}), f"{base.__name__}.ckpt", {}
    for name, epochs, ckpt_path in ("fit", 1, None), ("resume", 2, path):
        strategy, model = kind(), Net()
        options = {"accumulate_grad_batches": 4 // devices, "gradient_clip_val": CLIP, "callbacks": [EMA(0.5)]}
        trainer = new_trainer(strategy=strategy, devices=devices, max_epochs=epochs, **options)
        trainer.fit(model, loader(), loader(count=8), ckpt_path=ckpt_path)
        during_fit = list(strategy.recorded)
        if ckpt_path is None:
            trainer.save_checkpoint(path)
        results[name] = {"fit": during_fit, "all": strategy.recorded, "weights": weights(model)}

    strategy, model = kind(), Manual()
    trainer = new_trainer(strategy=strategy, devices=devices, callbacks=[EMAWeightAveraging(decay=0.5)])
    trainer.fit(model, loader(8 // devices))
    results["manual"] = {"fit": strategy.recorded, "all": strategy.recorded, "weights": weights(model)}
    return results


class Observer(L.Callback):
    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        parameters = dict(pl_module.named_parameters())
        self.seen = {
            "without_gradient": [name for name, parameter in parameters.items() if parameter.grad is None],
            "sharded": [name for name, parameter in parameters.items() if type(parameter).__name__ == "DTensor"],
            "dtype": str(pl_module.stem.weight.dtype),
        }


def observed_run(strategy, name, **arguments):
    """One epoch of full batches of 4 on each device, and the signs of the strategy's settings."""
    model, observer, path = Net(), Observer(), Path(f"{name}.ckpt")
    Block.calls.clear()
    trainer = new_trainer(strategy=strategy, callbacks=[observer], **arguments)
    trainer.fit(model, loader(count=16))
    calls = list(Block.calls)
    trainer.save_checkpoint(path)
    trainer.strategy.barrier()
    state = L.load_checkpoint(path)["optimizer_states"][0]["state"]
    return {
        **observer.seen,
        "weights": weights(model),
        "block_calls": calls,
        "saves_folder": path.is_dir(),
        "moment_dtype": str(state["stem.weight"]["exp_avg"].dtype),
    }
