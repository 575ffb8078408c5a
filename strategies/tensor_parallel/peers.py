"""Keeping the ranks that compute one batch alike: in their random draws, their batch and their whole weights."""

import sys
import zlib
from collections import Counter
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fulmen.strategies.comm.mesh import Mesh
from fulmen.strategies.common import rng
from fulmen.strategies.common.checksum import checksum
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.names import parameter_names
from fulmen.strategies.common.optimizers import parameters_of
from fulmen.strategies.engine.placements.block_calls import tensors_in
from fulmen.strategies.engine.run_state import RunState
from fulmen.strategies.engine.shards import local_tensor
from fulmen.strategies.tensor_parallel.weights import weight_of

#: Comparing values waits for the device. It is done so many times at first, and then at this interval.
_FIRST_COMPARISONS, _INTERVAL = 4, 100


class Peers:
    """Every tensor peer must make the same calls."""

    def __init__(self, run: RunState) -> None:
        self._run = run
        self._group = run.mesh.tensor
        self._steps: Counter[tuple[str, bool]] = Counter()
        self._updates = 0

    def begin_step(self, step: Any, arguments: Any) -> None:
        if isinstance(step, partial):  # as Fabric's are
            step, arguments = step.func, (step.args, step.keywords, arguments)
        kind = getattr(step, "__name__", ""), torch.is_grad_enabled()  # Each kind has its own loader.
        is_due = self._steps[kind] < _FIRST_COMPARISONS or self._steps[kind] % _INTERVAL == 0
        self._steps[kind] += 1
        if not self.share_draws("the start of a step") and not is_due:
            return
        sums = [(tensor.shape, checksum(tensor)) for tensor in tensors_in(arguments) if not tensor.is_nested]
        if any(other != sums for other in self._group.gather(sums, "comparing batches")):
            raise ConfigurationError(
                "The ranks that compute one batch together have loaded different batches. Split data by "
                "trainer.strategy.mesh.data.rank and .size, not by the global rank; a plain DataLoader is split for "
                "you. Call seed_everything before you make or split data at random, and seed any generator of your own."
            )

    def share_draws(self, tag: str) -> bool:
        """Give all peers the first one's random state, after code that only some have run. Returns if they differed."""
        if self._group.size == 1:
            return False
        device = self._run.device
        state = rng.capture(device)
        # A string's hash differs between processes, and so did None's before Python 3.12.
        host = hash((state["python"][1], tuple(state.get("numpy", (0, ()))[1]), state.get("numpy", [0] * 3)[2]))
        numbers = zlib.crc32(rng.torch_fingerprint(device)), host % 2**52
        if len(set(map(tuple, self._group.gather_numbers(numbers, tag)))) == 1:
            return False
        rng.restore(self._group.broadcast(state, 0, tag), device)
        return True

    def match_gradients(self, optimizer: Optimizer) -> None:
        """Before a step. Each peer has computed the gradients of the whole weights, and they must be equal."""
        self._updates += 1
        is_due = self._updates <= _FIRST_COMPARISONS * len(self._run.optimizers)
        if self._group.size == 1 or (self._run.device.type == "cpu" and not is_due):
            return
        gradients = {
            parameter: local_tensor(parameter.grad)
            for parameter in parameters_of(optimizer)
            if not self._is_split(parameter) and parameter.grad is not None
        }
        if is_due:
            self._compare(optimizer, gradients)
        if self._run.device.type != "cpu":  # A GPU's kernels may add in another order on each peer.
            self._group.broadcast_tensors(gradient for gradient in gradients.values() if not gradient.is_sparse)

    def _is_split(self, parameter: Tensor) -> bool:
        splits = self._run.layout.partition(parameter).splits
        return weight_of(parameter) is not None or any(split.axis == "tensor" for split in splits)

    def _compare(self, optimizer: Optimizer, gradients: dict[Tensor, Tensor]) -> None:
        names = dict(zip(parameters_of(optimizer), parameter_names(self._run.module, optimizer), strict=True))
        samples = {names[parameter]: _sample(gradient) for parameter, gradient in gradients.items()}
        first, *others = self._group.gather(samples, "comparing gradients")
        # A gradient that is all rounding, as that of a bias before a softmax, may differ by its own size.
        floor = 1e-3 * max((sample.norm() for sample in first.values()), default=0)
        for name in reversed(first):  # the one nearest to the loss spoils those before it
            if any((other[name] - first[name]).norm() > 0.05 * first[name].norm() + floor for other in others):
                raise ConfigurationError(
                    f"{name} is whole, but its gradient differs between the ranks that compute one batch. If its "
                    "layer lies between a colwise and a rowwise one, give it the style 'on_split_features'; in a "
                    "split sequence, 'sequence_parallel'. Otherwise a layer after it gives each rank only a part of "
                    "its output: use 'colwise_gather_output' there."
                )


def _sample(gradient: Tensor) -> Tensor:
    """Some sums that stand for its values."""
    values = gradient.detach().to_dense().flatten()
    values = values.abs() if values.is_complex() else values
    return torch.stack([part.sum(dtype=torch.float32) for part in values.chunk(64)] or [torch.zeros(())]).cpu()


def count_samples_once(mesh: Mesh, undo: ExitStack) -> None:
    """torchmetrics would add up the states of all processes, and so count each sample once for every peer."""
    metric: Any = sys.modules.get("torchmetrics.metric")
    if metric is None:
        return
    gather_all = metric.gather_all_tensors

    def gather_once(tensor: Tensor, group: Any = None) -> list[Tensor]:
        if group is not None:
            return gather_all(tensor, group)
        states = mesh.world.gather(tensor, "a torchmetrics state")
        return [state.to(tensor.device) for state in states[:: mesh.tensor.size]]

    undo.callback(setattr, metric, "gather_all_tensors", gather_all)
    metric.gather_all_tensors = gather_once
