"""The chosen strategy against a plain device.

Each rank repeats its own batches, with the random numbers that they had, on a whole model and no strategy. A plain
all-reduce averages the gradients. At each optimizer step it takes over the recorded weights and gradients, so that no
rounding adds up, or is blown up by Adam.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fulmen.checks.findings import Finding
from fulmen.checks.trials.trial import Probe, Stop
from fulmen.checks.trials.values import on_host, size_of
from fulmen.data.iterable import RankBatch
from fulmen.data.step_iterator import takes_iterator
from fulmen.loops.parts import Session
from fulmen.optim.closures import insists_on_closure
from fulmen.strategies import Strategy
from fulmen.strategies.comm.devices import Hardware
from fulmen.strategies.common import rng
from fulmen.strategies.common.memory import free_memory, settings_of, size_text
from fulmen.strategies.common.optimizers import needs_closure, parameters_of
from fulmen.strategies.common.torch_private import persistent_buffers
from fulmen.strategies.engine.gradients import gradient_state
from fulmen.strategies.engine.shards import consolidate

if TYPE_CHECKING:
    from fulmen.trainer import Trainer

Tensors = dict[str, Tensor]
#: In units of the trained weights: a plain device's gradients and Adam's state, and what the recording holds.
_TRAINING_FACTOR = 3
_RECORDING_FACTOR = 10
_REMEDY = (
    "Look for code that depends on global_rank or world_size, for a hook that reads gradients which are sharded, and "
    "in a strategy of your own for gradients that are not the mean over the ranks."
)


@dataclasses.dataclass
class _Batch:
    batch: RankBatch
    accumulate: int
    #: The random state when it had been loaded, and at each call of the step.
    random_states: list[rng.RandomState]


@dataclasses.dataclass
class _OptimizerStep:
    """Only rank 0 holds the tensors."""

    settings: list[dict[str, Any]]
    gradients: Tensors
    before: Tensors
    random_state: bytes
    #: None if the step was skipped, or has drawn random numbers.
    after: Tensors | None = None


class Recording:
    """The first updates under the chosen strategy. Every rank must make the same calls."""

    def __init__(self) -> None:
        self.batches: list[_Batch] = []
        self.steps: list[_OptimizerStep] = []
        self.first_weights: Tensors = {}
        self.batch_counts: list[Any] = []
        #: Why no plain device can repeat the batches, and why it cannot repeat the updates.
        self.no_replay: str | None = None
        self.no_comparison: str | None = None
        self.is_plain = False
        #: The step uses collectives, and random numbers.
        self.communicates = self.draws = False
        self._is_open = True

    def begin(self, session: Session) -> None:
        strategy, trainer = session.strategy, session.trainer
        self.batch_counts = list(trainer.batch_counts["train"])
        self.is_plain = type(strategy) is Strategy and not strategy.activation_checkpointing_policy
        if takes_iterator(session.module.training_step):
            self.no_replay = "training_step reads its own batches, from dataloader_iter."
        elif not self.is_plain:
            self.no_replay = _lack_of_memory(session)
        if any(needs_closure(optimizer) or insists_on_closure(optimizer) for optimizer in trainer.optimizers):
            self.no_comparison = "the optimizer evaluates the loss itself."
        elif session.updater.has_pending_gradients:
            self.no_comparison = "the checkpoint was saved inside an update."
        self.no_comparison = self.no_replay or self.no_comparison
        if self._compares:
            self.first_weights = _whole_weights(session, list(session.module.parameters()))
        group = strategy.mesh.data
        vars(group)["all_gather"] = partial(self._all_gather, session, group.all_gather)

    @property
    def _compares(self) -> bool:
        return self._is_open and not (self.is_plain or self.no_comparison)

    def close(self) -> None:
        self._is_open = False

    def begin_batch(self, session: Session, batch: RankBatch) -> None:
        if self._is_open:
            kept = dataclasses.replace(batch, data=on_host(batch.data), filler_source_rank=None, iterator=None)
            state = rng.capture(session.strategy.device)
            self.batches.append(_Batch(kept, session.trainer.accumulate_grad_batches, [state]))
            batch.data = on_host(batch.data) if batch.iterator is None else batch.data  # It may be a view of the data.

    def step(self, session: Session, call: Callable[[], Any]) -> Any:
        group = session.strategy.mesh.data
        if self._is_open:
            self.batches[-1].random_states.append(rng.capture(session.strategy.device))
        collectives, random_state = group.direct_collectives, rng.torch_fingerprint(session.strategy.device)
        outputs = call()
        self.draws |= rng.torch_fingerprint(session.strategy.device) != random_state
        # Under manual optimization, the strategy's own collectives are inside the step too.
        self.communicates |= group.direct_collectives != collectives and session.module.automatic_optimization
        return outputs

    def _all_gather(self, session: Session, all_gather: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        self.communicates |= session.strategy.mesh.data.size > 1 and session.metrics.hook == "training_step"
        return all_gather(*args, **kwargs)

    def end_batch(self, index: int) -> None:
        if self._is_open:
            self.batches[-1].batch.index = index

    def before_optimizer_step(self, session: Session, optimizer: Any) -> None:
        if not self._compares:
            return
        strategy, names = session.strategy, _names_of(session.module, parameters_of(optimizer))
        weights = _whole_weights(session, parameters_of(optimizer))
        gradients = _on_first_rank(session, {k: v for k, v in gradient_state(strategy).items() if k in names})
        gradients = {name: gradient.float() / float(strategy.gradient_scale) for name, gradient in gradients.items()}
        settings = copy.deepcopy([settings_of(group) for group in optimizer.param_groups])
        self.steps.append(_OptimizerStep(settings, gradients, weights, rng.torch_fingerprint(strategy.device)))

    def after_optimizer_step(self, session: Session, optimizer: Any) -> None:
        if self._compares and self.steps:
            has_drawn = rng.torch_fingerprint(session.strategy.device) != self.steps[-1].random_state
            if not session.strategy.mesh.world.any(has_drawn, "a trial's step"):
                self.steps[-1].after = _whole_weights(session, parameters_of(optimizer))


def _lack_of_memory(session: Session) -> str | None:
    strategy, parameters = session.strategy, list(session.module.parameters())
    whole = sum(parameter.nbytes for parameter in parameters)
    trained = sum(parameter.nbytes for parameter in parameters if parameter.requires_grad)
    on_device, host = whole + _TRAINING_FACTOR * trained, torch.device("cpu")
    on_node = strategy.world.local_size * (on_device if strategy.device == host else whole)
    needs = {strategy.device: on_device, host: on_node + _RECORDING_FACTOR * trained}
    lacking = [(device.type, size) for device, size in needs.items() if size > free_memory(device)]
    for lacks in strategy.mesh.world.gather(lacking, "a trial's memory"):
        for device, size in lacks:
            return f"the model is too large for one device. This would take {size_text(size)} of {device} memory."
    return None


def _names_of(module: nn.Module, parameters: list[Tensor]) -> Tensors:
    wanted = set(parameters)
    return {name: weight for name, weight in module.named_parameters() if weight in wanted and weight.requires_grad}


def _whole_weights(session: Session, parameters: list[Tensor]) -> Tensors:
    state = session.strategy.module_state()
    return _on_first_rank(
        session, {name: state[name] for name in _names_of(session.module, parameters) if name in state}
    )


def _on_first_rank(session: Session, tensors: dict[str, Any]) -> Tensors:
    world = session.strategy.mesh.world
    whole = consolidate(tensors, world)
    return on_host(whole) if world.rank == 0 else {}


class PlainDevice(Strategy):
    """To the module it is the only process. `real` has the connections to the others."""

    def __init__(self, real: Strategy) -> None:
        super().__init__()
        self.configure(Hardware((real.device,)), real.precision)
        self.real = real
        self._share = 1.0

    def setup_module(self, module: nn.Module) -> None:
        super().setup_module(module)
        self._copy_from_first_rank([*module.parameters(), *persistent_buffers(module)])

    def exchange(self, weight: float) -> float:
        ranks = self.real.mesh.data
        total = sum(ranks.gather(weight, "a plain step"))
        self._share = weight * ranks.size / total if total else 1.0
        return total

    def backward(self, loss: Tensor | None, scale: float, run: Callable[[Tensor], None], last: bool) -> None:
        super().backward(loss, scale * self.real.mesh.data.size, run, last)
        if last:
            self._average(1.0)

    def manual_backward(self, loss: Tensor, run: Callable[[Tensor], None]) -> None:
        super().manual_backward(loss, run)
        self._average(self._share)

    def finish_gradients(self, optimizer: torch.optim.Optimizer) -> None:
        if self.manual:  # The step may have set gradients in another way.
            self._average(self._share)
        super().finish_gradients(optimizer)

    def sync_buffers(self) -> None:
        if self.real.broadcast_buffers:
            self._copy_from_first_rank(list(persistent_buffers(self.module)))

    def _copy_from_first_rank(self, tensors: list[Tensor]) -> None:
        self.real.mesh.world.gather(None, "a plain broadcast")
        self.real.mesh.world.broadcast_tensors(tensors)

    @torch.no_grad()
    def _average(self, share: float) -> None:
        ranks, parameters = self.real.mesh.data, dict(self.module.named_parameters())
        if ranks.size == 1:
            return
        local = {name: weight.grad.is_sparse for name, weight in parameters.items() if weight.grad is not None}
        sparse = {
            name: is_sparse for names in ranks.gather(local, "plain gradients") for name, is_sparse in names.items()
        }
        for name, is_sparse in sparse.items():
            weight = parameters[name]
            mean = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense() * (share / ranks.size)
            ranks.sum_tensors([mean])
            weight.grad = mean.to_sparse(1) if is_sparse else mean


class Replay(Probe):
    """A trial on a plain device, with the recorded batches."""

    def __init__(self, recording: Recording, strategy: Strategy) -> None:
        self.recording = recording
        self._strategy = strategy
        self._random_states: list[rng.RandomState] = []

    def adjust(self, trainer: Trainer) -> None:
        trainer.strategy = self._strategy
        trainer.val_check_interval = 1.0
        trainer.global_batch_size = None

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        del self._strategy  # It holds the module.

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        trainer.batch_counts["train"] = self.recording.batch_counts  # For `estimated_stepping_batches`.

    def batches(self, load: Callable[[], Iterator[RankBatch]]) -> Iterator[RankBatch]:
        session = self.session
        session.trainer.batch_counts["train"] = self.recording.batch_counts
        for recorded in self.recording.batches:
            session.trainer.accumulate_grad_batches = recorded.accumulate
            loaded, *self._random_states = recorded.random_states
            rng.restore(loaded, session.strategy.device)
            sits_out = recorded.batch.is_filler and session.module.automatic_optimization
            yield dataclasses.replace(recorded.batch, data=None if sits_out else on_host(recorded.batch.data))
        raise Stop

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if trainer.is_last_batch:
            raise Stop


class Comparer(Replay):
    """`difference` is set on rank 0."""

    def __init__(self, recording: Recording, real: Strategy) -> None:
        super().__init__(recording, PlainDevice(real))
        self._world = real.mesh.world
        self._has_short_numbers = "16" in real.precision.name
        self._has_short_weights = real.precision.name.endswith("16-true")
        self.compared = self._steps = 0
        self.difference: Finding | None = None

    def batches(self, load: Callable[[], Iterator[RankBatch]]) -> Iterator[RankBatch]:
        self._load_weights(self.recording.first_weights)
        return super().batches(load)

    def step(self, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._random_states:
            rng.restore(self._random_states.pop(0), self.session.strategy.device)
        return training_step(*args, **kwargs)

    @torch.no_grad()
    def on_before_optimizer_step(self, trainer: Trainer, pl_module: Any, optimizer: Any) -> None:
        if self._steps == len(self.recording.steps):
            raise Stop
        recorded, parameters = self.recording.steps[self._steps], _names_of(pl_module, parameters_of(optimizer))
        self._steps += 1
        scale = float(trainer.strategy.gradient_scale)
        if self._world.rank == 0:
            plain = {name: weight.grad for name, weight in parameters.items() if weight.grad is not None}
            plain = {name: gradient.to_dense().cpu().float() / scale for name, gradient in plain.items()}
            if all(gradient.isfinite().all() for gradient in (*plain.values(), *recorded.gradients.values())):
                self.compared += 1
                self._compare("the gradient of", parameters, recorded.gradients, plain, self._has_short_numbers)
        self._stop_if_different()
        for group, settings in zip(optimizer.param_groups, recorded.settings, strict=False):
            group.update(settings)  # A script may choose its rate by the number of processes.
        self._load_weights(recorded.before)
        for name, gradient in self._from_first_rank(recorded.gradients):
            weight = parameters[name]
            is_sparse = weight.grad is not None and weight.grad.is_sparse
            weight.grad = (gradient * scale).to(weight).to_sparse(1) if is_sparse else (gradient * scale).to(weight)

    @torch.no_grad()
    def on_after_optimizer_step(self, trainer: Trainer, pl_module: Any, optimizer: Any) -> None:
        recorded, parameters = self.recording.steps[self._steps - 1], _names_of(pl_module, parameters_of(optimizer))
        # Sharded strategies step float32 copies of 16-bit weights, which is meant to differ.
        if self._world.rank == 0 and recorded.after is not None and not self._has_short_weights:
            names = [name for name in parameters if name in recorded.before and name in recorded.after]
            chosen = {name: recorded.after[name] - recorded.before[name] for name in names}
            plain = {name: parameters[name].cpu() - recorded.before[name] for name in names}
            rounding = {
                name: torch.finfo(parameters[name].dtype).eps * size_of(recorded.before[name]) for name in names
            }
            self._compare("from equal gradients, the step of", names, chosen, plain, is_rough=True, rounding=rounding)
        self._stop_if_different()
        if self._world.broadcast(recorded.after is not None, 0, "a plain step's weights"):
            self._load_weights(recorded.after or {})

    def _compare(
        self, what: str, names: Any, chosen: Tensors, plain: Tensors, is_rough: bool, rounding: Any = None
    ) -> None:
        """A tensor that should be 0, as the gradient of a bias before BatchNorm, is all rounding: hence the floor."""
        tolerance = 0.08 if is_rough else 0.01
        floor = tolerance * max(map(size_of, plain.values()), default=0.0)
        for name in names:
            zero = torch.zeros(())
            ours, theirs = chosen.get(name, zero), plain.get(name, zero)
            gap, size = size_of(ours - theirs), size_of(theirs)
            if gap > tolerance * (size + floor) + (rounding or {}).get(name, 0.0):
                sizes = f"by {gap / size:.0%}, and is {size_of(ours) / size:.3g} times as large" if size else "from 0"
                message = f"In optimizer step {self._steps}, {what} {name} differs from a plain device's {sizes}."
                self.difference = Finding("error", f"The strategy changes the result. {message}", _REMEDY)
                return

    def _stop_if_different(self) -> None:
        if self._world.any(self.difference is not None, "comparing with a plain device"):
            raise Stop

    @torch.no_grad()
    def _load_weights(self, weights: Tensors) -> None:
        parameters = dict(self.session.module.named_parameters())
        for name, values in self._from_first_rank(weights):
            parameters[name].data.copy_(values)

    def _from_first_rank(self, tensors: Tensors) -> list[tuple[str, Tensor]]:
        kinds = {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
        kinds = self._world.broadcast(kinds, 0, "a recorded step")
        received = tensors if self._world.rank == 0 else {k: torch.empty(s, dtype=d) for k, (s, d) in kinds.items()}
        self._world.broadcast_tensors(received.values())
        return list(received.items())
