"""Finding out whether a few steps fit in memory, when only one of several ranks may run out."""

from __future__ import annotations

import math
from collections.abc import Callable, Sized
from functools import partial, wraps
from typing import Any, NamedTuple

from fulmen.compat.tuner.trial import STAGES, few_validation_batches, loaders_of, trial
from fulmen.compat.utilities.memory import garbage_collection_cuda
from fulmen.data.iterable import RankBatch
from fulmen.loops.evaluate import evaluate, predict
from fulmen.loops.fit import fit_loop
from fulmen.loops.out_of_memory import is_out_of_memory
from fulmen.loops.parts import Session
from fulmen.trainer import Trainer

#: Every rank comes to these hooks equally often.
_AGREEMENTS = ("on_train_batch_end", *(f"on_{stage}_epoch_end" for stage in ("validation", "test", "predict")))


class Outcome(NamedTuple):
    fits: bool
    #: The largest batch that the data can fill on every rank.
    most_samples: float


def try_steps(trainer: Trainer, steps: int) -> Outcome:
    """Run `steps` updates, or batches of an evaluation, with newly loaded data. All ranks get the same outcome."""
    stage = STAGES[trainer.state.fn]
    limits: dict[str, Any] = {f"limit_{name}_batches": steps for name in ("val", "test", "predict")}
    if stage == "train":
        limits |= {"max_steps": trainer.global_step + steps, "limit_train_batches": 1.0, "max_epochs": -1}
        limits["limit_val_batches"] = few_validation_batches(trainer, steps)
    garbage_collection_cuda()
    most_samples = math.inf
    try:
        with trial(trainer, [], **limits) as session:
            datasets = [loader.dataset for loader in loaders_of(session)]
            lengths = [len(dataset) if isinstance(dataset, Sized) else math.inf for dataset in datasets]
            most_samples = max(lengths, default=math.inf) / session.strategy.mesh.data.size
            catcher = _Catcher(session)
            if stage == "train":
                fit_loop(session)
            elif stage == "predict":
                predict(session, keep=False)
            else:
                evaluate(session, stage)
            catcher.agree()
            fits = not catcher.has_run_out
    except (RuntimeError, MemoryError) as error:  # From the optimizer, or from a loader.
        if trainer.world_size > 1 or not is_out_of_memory(error):
            raise
        fits = False
    garbage_collection_cuda()
    return Outcome(fits, min(trainer.strategy.mesh.world.gather(most_samples, "scale_batch_size")))


class _Catcher:
    """Keeps a rank that has run out of memory in step with the others, until all have learnt of it.

    To the loops, that rank's step has returned None, or its backward pass has reached only some of the weights. Every
    strategy can finish such an update. From then on the rank skips the user's code.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self.has_run_out = False
        hooks = session.hooks
        hooks.listeners = {name: list(map(self._guarded, called)) for name, called in hooks.listeners.items()}
        for name in _AGREEMENTS:
            hooks.listeners.setdefault(name, []).insert(0, self.agree)
        hooks.backward = self._guarded(hooks.backward)
        session.data.enter_batch = partial(self._enter_batch, session.data.enter_batch)  # type: ignore[method-assign]
        compiler = session.compiler or (lambda step: step)
        object.__setattr__(session, "compiler", lambda step: self._guarded(compiler(step)))  # A Session is frozen.

    def agree(self, *_: Any) -> None:
        self.has_run_out = self._session.strategy.mesh.world.any(self.has_run_out, "scale_batch_size")
        self._session.trainer.should_stop |= self.has_run_out

    def _guarded(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if self.has_run_out:
                return None
            try:
                return function(*args, **kwargs)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            self.has_run_out = True
            return None

        return call

    def _enter_batch(self, enter: Callable[..., None], batch: RankBatch, *args: Any) -> None:
        self._guarded(enter)(batch, *args)
        if self.has_run_out:
            batch.data = None  # As when a collate function gives up.
