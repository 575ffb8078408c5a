"""One pass of validation, testing or prediction."""

import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from fulmen.callbacks.base import EndStep
from fulmen.checks.signatures import step_arguments
from fulmen.hooks import ModuleHooks
from fulmen.loops.logs import write_logs
from fulmen.loops.parts import Session
from fulmen.loops.stop import exit_if_signalled
from fulmen.metrics import metric_objects
from fulmen.metrics.recorder import Row
from fulmen.metrics.series import MetricKey
from fulmen.strategies.comm.fillers import FillerVote
from fulmen.strategies.common.tree import move_to_device
from fulmen.strategies.common.user_code import defines, is_user_code

#: During a fit's validation the ranks exchange their signals every so many batches, and otherwise run freely.
_SIGNAL_INTERVAL = 8


def evaluate(session: Session, stage: str, verbose: bool = False) -> list[dict[str, float]]:
    """A "validation" or "test" pass. Returns each loader's metrics over all ranks."""
    trainer, metrics, hooks = session.trainer, session.metrics, session.hooks
    streams = session.data.evaluation(stage)
    with evaluation_mode(session, stage), metrics.separate_pass():
        hooks.call(f"on_{stage}_start")
        hooks.call(f"on_{stage}_epoch_start")
        rows: list[dict[int, Row]] = [{} for _ in streams]
        for loader, index, _ in run_batches(session, stage):
            if row := metrics.local_row(only_batch=metrics.batch_number):
                rows[loader][index] = row
        if not trainer.sanity_checking:
            write_step_rows(session, rows)

        metric_objects.align_list_states(session.module, session.strategy.mesh.world, session.strategy.device)
        metrics.sync_epoch()  # Once for the hook to read, and once after it for what it logs.
        hooks.call(f"on_{stage}_epoch_end")
        results = {key: value for key, value in metrics.sync_epoch().items() if key.logger}
        if not trainer.sanity_checking:
            write_logs(session, by_name(results))
            if trainer.state.fn == "fit":  # This must come before the next hook, which may save.
                session.progress.validations += 1
                session.progress.validation_due = False
        hooks.call(f"on_{stage}_end")
    reports = [
        {name: float(value) for name, value in by_name(results, loader).items()} for loader in range(len(streams))
    ]
    if verbose and trainer.is_global_zero:
        print_results(stage, {name: value for report in reports for name, value in report.items()})
    return reports


def predict(session: Session, keep: bool) -> list[Any] | None:
    """Every batch's prediction, from all ranks, in the loader's order: a list, or a list for each loader."""
    predictions: list[dict[int, Any]] = [{} for _ in session.data.evaluation("predict")]
    session.trainer._predictions = predictions if keep else None
    with evaluation_mode(session, "predict"):
        session.hooks.call("on_predict_start")
        session.hooks.call("on_predict_epoch_start")
        for loader, index, outputs in run_batches(session, "predict"):
            if keep:
                predictions[loader][index] = move_to_device(outputs, torch.device("cpu"))
        session.hooks.call("on_predict_epoch_end")
        session.hooks.call("on_predict_end")
    if not keep:
        return None
    ordered = [list(itertools.chain(*gather_by_batch(session, local))) for local in predictions]
    return ordered[0] if len(ordered) == 1 else ordered


def run_batches(session: Session, stage: str) -> Iterator[tuple[int, int, Any]]:
    """Run the stage's step over its loaders. Yields the loader, index and outputs of each batch that is no filler."""
    trainer, hooks, strategy = session.trainer, session.hooks, session.strategy
    streams = session.data.evaluation(stage)
    name = f"{stage}_step"
    step = session.step_function(name)
    arguments = step_arguments(getattr(session.module, name), len(streams) > 1)
    filler_vote = FillerVote(strategy.mesh.data, always=False, gathers_weights=bool(strategy.layout.blocks))
    signal_interval = 1 if strategy.mesh.world.size == 1 else _SIGNAL_INTERVAL
    at_most = trainer.num_sanity_val_steps if trainer.sanity_checking else math.inf
    numbers = itertools.count()
    voters = [callback for callback in trainer.callbacks if getattr(callback, "skips_step", None) is not None]
    strategy.sync_weights()
    strategy.weight_replicas.begin_step()
    for loader in range(len(streams)):
        loader_argument = (loader,) if len(streams) > 1 else ()
        batches = session.data.evaluation_batches(stage, loader, at_most)
        for batch in session.profiler.timed_iterator(f"{stage} data", batches):
            if strategy.layout.blocks:  # One exchange, in place of one for each gather.
                strategy.mesh.data.gather_numbers([], f"a {stage} batch")
                strategy.begin_batch(None if batch.filler_source_rank is not None else f"{stage} {loader}")
            if filler_vote.begin(batch.is_filler, batch.filler_source_rank is not None):
                with session.metrics.in_hook(name):
                    session.data.enter_batch(batch, loader, next(numbers))
                    session.metrics.loader = loader if loader_argument else None
                    strategy.is_filler_batch = batch.is_filler
                    hooks.call(f"on_{stage}_batch_start", batch.data, batch.index, *loader_argument)
                    outputs = None
                    if not (voters and all(callback.skips_step for callback in voters)):
                        with suppress(EndStep):
                            outputs = strategy.run_step(step, *arguments((batch.data, batch.index, loader)))
                    hooks.call(f"on_{stage}_batch_end", outputs, batch.data, batch.index, *loader_argument)
                    strategy.is_filler_batch = False
                    session.data.leave_batch()
                if not batch.is_filler:
                    yield loader, batch.index, outputs
                outputs = batch.data = None  # They would stay on the device during the next step otherwise.
            filler_vote.end()
            if session.resume.is_validating and batch.index % signal_interval == 0:
                exit_if_signalled(trainer, session.lifecycle.saver)  # A resume repeats this pass.
        if loader + 1 < len(streams) and stage != "predict":
            metric_objects.align_list_states(session.module, strategy.mesh.world, strategy.device)
            session.metrics.end_loader(loader)
    strategy.weight_replicas.end_step()
    strategy.sync_weights()
    strategy.begin_batch(None)


@contextmanager
def evaluation_mode(session: Session, stage: str) -> Iterator[None]:
    """No gradients, and layers in evaluation mode. Afterwards each layer has the mode that it had before."""
    module, trainer = session.module, session.trainer
    # Inference tensors cannot take part in later training, nor be written by gloo's threads.
    uses_inference_mode = trainer.inference_mode and trainer.state.fn != "fit" and trainer.world_size == 1
    session.strategy.sync_weights()
    session.strategy.weight_replicas.check()
    session.data.seed(stage, session.progress.epoch, session.progress.position)
    gradient_mode = torch.inference_mode() if uses_inference_mode else torch.no_grad()
    with ExitStack() as outermost, gradient_mode, ExitStack() as restoring:
        for callback in trainer.callbacks:
            outermost.enter_context(callback._while_evaluating(trainer, module))
        # After a failure too, or the next fit would train in evaluation mode.
        restoring.callback(set_modes, [(layer, layer.training) for layer in module.modules()])
        getattr(module, f"on_{stage}_model_eval")()
        yield
        if defines(module, f"on_{stage}_model_train", ModuleHooks):
            getattr(module, f"on_{stage}_model_train")()
            restoring.pop_all()
    if uses_inference_mode:
        metric_objects.leave_inference_mode(module)
    session.strategy.sync_weights()


def set_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    for layer, is_training in modes:  # A layer's own `train` may have to undo more, as loralib's merged weights.
        if layer.training != is_training and is_user_code(type(layer).train):
            layer.train(is_training)
        layer.training = is_training


def write_step_rows(session: Session, rows: list[dict[int, Row]]) -> None:
    """Per-step values wait for the end of the pass, so that the ranks need not communicate at every batch."""
    evaluated = session.progress.evaluated
    for loader, local_rows in enumerate(rows):
        counter = f"{session.trainer.state.fn}/{loader}"
        for rank_rows in gather_by_batch(session, local_rows):
            step = evaluated.get(counter, 0)
            # The ranks number their batches differently if one has sat a step out, but these belong together.
            together = [{key: (0, part) for key, (_, part) in row.items()} for row in rank_rows]
            write_logs(session, session.metrics.publish_row(together), step)
            evaluated[counter] = step + 1


def gather_by_batch(session: Session, local_values: dict[int, Any]) -> list[list[Any]]:
    """For each batch index in order, the values of the ranks that have one, by rank."""
    ranks = session.strategy.mesh.data.gather(local_values, "the end of a pass")
    return [[values[index] for values in ranks if index in values] for index in sorted(set().union(*ranks))]


def by_name(results: dict[MetricKey, Tensor], loader: int | None = None) -> dict[str, Tensor]:
    """All results, or those of one `loader` and those that belong to none."""
    chosen = (key for key in results if loader is None or key.loader in (None, loader))
    return {key.names("epoch")[0]: results[key] for key in chosen}


def print_results(stage: str, results: dict[str, float]) -> None:
    if results:
        width = max(map(len, results))
        lines = (f"  {name:{width}}  {results[name]:.6g}" for name in sorted(results))
        print(f"{stage.capitalize()} results", *lines, sep="\n")
