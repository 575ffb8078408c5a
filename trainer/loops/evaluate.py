"""One pass of validation, testing or prediction."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fulmen.checks.signatures import step_arguments
from fulmen.hooks import ModuleHooks
from fulmen.loops.stop import leave_if_signalled
from fulmen.metrics import metric_objects
from fulmen.metrics.recorder import Row
from fulmen.metrics.series import MetricKey
from fulmen.strategies.comm.fillers import FillerVote
from fulmen.strategies.common.tree import move_to_device
from fulmen.strategies.common.user_code import overrides

if TYPE_CHECKING:
    from fulmen.loops.run import Run

#: During a fit's validation the ranks meet this often to look for signals, and otherwise run freely.
_SIGNAL_INTERVAL = 8


def evaluate(run: Run, stage: str, verbose: bool = False) -> list[dict[str, float]]:
    """A "validation" or "test" pass. Returns each loader's metrics over all ranks."""
    trainer, metrics, hooks = run.trainer, run.metrics, run.hooks
    streams = run.data.evaluation(stage)
    with evaluation_mode(run, stage), metrics.separate_pass():
        hooks.call(f"on_{stage}_start")
        hooks.call(f"on_{stage}_epoch_start")
        rows: list[dict[int, Row]] = [{} for _ in streams]
        for loader, index, _ in run_batches(run, stage):
            if row := metrics.local_row(only_batch=metrics.batch_number):
                rows[loader][index] = row
        if not trainer.sanity_checking:
            write_step_rows(run, rows)

        metric_objects.align_list_states(run.module, run.strategy.group, run.strategy.device)
        metrics.sync_epoch()  # for the hook to read; and again after it, for what it logs
        hooks.call(f"on_{stage}_epoch_end")
        results = {label: value for label, value in metrics.sync_epoch().items() if label.logger}
        if not trainer.sanity_checking:
            run.write_logs(by_name(results))
            if trainer.state.fn == "fit":  # before the next hook, which may save
                run.progress.validations += 1
                run.progress.validation_due = False
        hooks.call(f"on_{stage}_end")
    reports = [{name: float(value) for name, value in by_name(results, i).items()} for i in range(len(streams))]
    if verbose and trainer.is_global_zero:
        print_results(stage, {name: value for report in reports for name, value in report.items()})
    return reports


def predict(run: Run, keep: bool) -> list[Any] | None:
    """Every batch's prediction, from all ranks, in the loader's order: a list, or a list for each loader."""
    predictions: list[dict[int, Any]] = [{} for _ in run.data.evaluation("predict")]
    with evaluation_mode(run, "predict"):
        run.hooks.call("on_predict_start")
        run.hooks.call("on_predict_epoch_start")
        for loader, index, outputs in run_batches(run, "predict"):
            if keep:
                predictions[loader][index] = move_to_device(outputs, torch.device("cpu"))
        run.hooks.call("on_predict_epoch_end")
        run.hooks.call("on_predict_end")
    if not keep:
        return None
    ordered = [list(itertools.chain(*by_round(run, own))) for own in predictions]
    return ordered[0] if len(ordered) == 1 else ordered


def run_batches(run: Run, stage: str) -> Iterator[tuple[int, int, Any]]:
    """Run the stage's step over its loaders. Yields the loader, round and outputs of each batch that is no filler."""
    trainer, metrics, hooks, strategy = run.trainer, run.metrics, run.hooks, run.strategy
    streams = run.data.evaluation(stage)
    name = f"{stage}_step"
    step, arguments = run.prepared_step(name), step_arguments(getattr(run.module, name), len(streams) > 1)
    filler_vote = FillerVote(strategy.group, always=False)
    at_most = trainer.num_sanity_val_steps if trainer.sanity_checking else math.inf
    numbers = itertools.count()
    for loader, stream in enumerate(streams):
        loader_argument = (loader,) if len(streams) > 1 else ()
        for turn in run.profiler.timed_iterator(f"{stage} data", stream.batches(run.progress.epoch, at_most=at_most)):
            if filler_vote.begin(turn.is_filler, turn.filler_source_rank is not None):
                run.enter_batch(turn, loader, next(numbers))
                metrics.loader = loader if loader_argument else None
                hooks.call(f"on_{stage}_batch_start", turn.data, turn.index, *loader_argument)
                metrics.hook = name
                outputs = strategy.run_step(step, *arguments((turn.data, turn.index, loader)))
                hooks.call(f"on_{stage}_batch_end", outputs, turn.data, turn.index, *loader_argument)
                run.leave_batch()
                if not turn.is_filler:
                    yield loader, turn.index, outputs
                outputs = turn.data = None  # or they would stay on the device during the next step
            filler_vote.end()
            if run.before_validation and (strategy.group.size == 1 or turn.index % _SIGNAL_INTERVAL == 0):
                leave_if_signalled(run)  # a resume repeats this pass
        if loader + 1 < len(streams) and stage != "predict":
            metric_objects.align_list_states(run.module, strategy.group, strategy.device)
            metrics.end_loader(loader)


@contextmanager
def evaluation_mode(run: Run, stage: str) -> Iterator[None]:
    """No gradients, and layers in evaluation mode. Afterwards each layer has the mode that it had before."""
    module, trainer = run.module, run.trainer
    # Inference tensors cannot take part in later training, nor be written by gloo's threads.
    uses_inference_mode = trainer.inference_mode and trainer.state.fn != "fit" and run.strategy.group.size == 1
    with torch.inference_mode() if uses_inference_mode else torch.no_grad(), ExitStack() as restoring:
        # After a failure too, or the next fit would train in evaluation mode.
        restoring.callback(set_modes, [(layer, layer.training) for layer in module.modules()])
        getattr(module, f"on_{stage}_model_eval")()
        yield
        if overrides(module, f"on_{stage}_model_train", ModuleHooks):
            getattr(module, f"on_{stage}_model_train")()
            restoring.pop_all()
    if uses_inference_mode:
        metric_objects.leave_inference_mode(module)


def set_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    for layer, is_training in modes:
        layer.training = is_training


def write_step_rows(run: Run, rows: list[dict[int, Row]]) -> None:
    """Per-step values wait for the end of the pass, so that the ranks need not meet at every batch."""
    for loader, own in enumerate(rows):
        key = f"{run.trainer.state.fn}/{loader}"
        for parts in by_round(run, own):
            step = run.progress.evaluated.get(key, 0)
            # The ranks number their batches differently if one has sat a round out, but these belong together.
            together = [{label: (0, part) for label, (_, part) in row.items()} for row in parts]
            run.write_logs(run.metrics.publish_row(together), step)
            run.progress.evaluated[key] = step + 1


def by_round(run: Run, own: dict[int, Any]) -> list[list[Any]]:
    """For each round in order, the values of the ranks that have one, by rank."""
    ranks = run.strategy.group.gather(own, "the end of a pass")
    return [[values[index] for values in ranks if index in values] for index in sorted(set().union(*ranks))]


def by_name(results: dict[MetricKey, Tensor], loader: int | None = None) -> dict[str, Tensor]:
    """All results, or those of one `loader` and those that belong to none."""
    chosen = (label for label in results if loader is None or label.loader in (None, loader))
    return {label.names("epoch")[0]: results[label] for label in chosen}


def print_results(stage: str, results: dict[str, float]) -> None:
    if results:
        width = max(map(len, results))
        lines = (f"  {name:{width}}  {results[name]:.6g}" for name in sorted(results))
        print(f"{stage.capitalize()} results", *lines, sep="\n")
