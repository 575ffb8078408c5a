"""Every run that needs two processes, in one script. Each rank leaves its results in the working directory."""

import torch
from compat_models import FIXTURES, Net, counting_hook, loader, new_trainer, outcome, sharded_run, unpickle, weights
from compat_strategies import CLIP, Averaging, AveragingByReduce, observed_run, recorded_runs

from fulmen.strategies import DDPStrategy, FSDPStrategy, ShardedStrategy


def collectives(strategy):
    value, is_first = torch.tensor([strategy.global_rank + 1.0]), strategy.global_rank == 0
    leaf = value.clone().requires_grad_()
    return {
        "all_gather": [
            strategy.all_gather(value),
            strategy.all_gather(tensor=value),
            strategy.all_gather(value, False),
            strategy.all_gather(leaf, True),
            strategy.all_gather(leaf, sync_grads=True),
        ],
        "mean": [strategy.reduce(value), strategy.reduce(value, "mean"), strategy.reduce(value, reduce_op="avg")],
        "sum": [strategy.reduce(value, "sum"), strategy.reduce(tensor=value, reduce_op="sum")],
        "number": strategy.reduce(strategy.global_rank + 1.0),
        "input": value,
        "gather": strategy.gather(strategy.global_rank),
        "broadcast": [strategy.broadcast(is_first), strategy.broadcast(obj=is_first, src=1)],
        "decision": [strategy.reduce_boolean_decision(is_first), strategy.reduce_boolean_decision(is_first, all=False)],
    }


def main():
    results = {base.__name__: recorded_runs(base, 2) for base in (DDPStrategy, ShardedStrategy, FSDPStrategy)}

    for kind in Averaging, AveragingByReduce:
        model = Net()
        trainer = new_trainer(strategy=kind(), devices=2, accumulate_grad_batches=2, gradient_clip_val=CLIP)
        trainer.fit(model, loader(count=26))  # in the last round, rank 1 has no batch
        results[kind.__name__] = weights(model)
    results["collectives"] = collectives(trainer.strategy)

    for path in sorted(FIXTURES.glob("pickles/distributed_*.pkl")):
        name = path.stem
        counting_hook.states.clear()
        seen = observed_run(unpickle(name), name, devices=2, precision="bf16-true" if "masters" in name else None)
        results[name] = {**seen, "hook_states": list(counting_hook.states)}

    results["folder"] = outcome(sharded_run(strategy="fsdp", devices=2, ckpt_path=FIXTURES / "sharded.ckpt"))
    torch.save(results, f"rank-{trainer.global_rank}.pt")


if __name__ == "__main__":
    main()
