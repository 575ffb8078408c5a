"""Whether the loss is a mean over samples that are computed apart. The step runs on changed forms of one batch."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from fulmen.checks.findings import Finding
from fulmen.checks.trials.comparison import Recording, Replay
from fulmen.checks.trials.operations import Dependence, Trace, dependences
from fulmen.checks.trials.parameters import loss_in
from fulmen.checks.trials.trial import Stop
from fulmen.checks.trials.values import digest, tensors_in
from fulmen.strategies import Strategy
from fulmen.strategies.comm.devices import Hardware
from fulmen.strategies.common import rng
from fulmen.strategies.common.torch_private import registries
from fulmen.strategies.common.tree import map_batch

_WRONG_DIMENSION = "Check its dim, and the view or transpose before it."
_WRONG_ORDER = "Pass batch_first=True, or transpose its input."
#: Operations that nobody runs across samples on purpose, and the remedy.
_NEVER_ACROSS = {
    **dict.fromkeys(("softmax", "log_softmax", "softmin", "layer_norm", "group_norm", "rms_norm"), _WRONG_DIMENSION),
    **dict.fromkeys(("multi_head_attention_forward", "lstm", "gru", "rnn_tanh", "rnn_relu"), _WRONG_ORDER),
    "scaled_dot_product_attention": "It takes (batch, heads, length, width). Check the view or transpose before it.",
}
_WEIGHTED = ("linear", "conv1d", "conv2d", "conv3d")
#: A layer with such a name mixes samples on purpose.
_DELIBERATE = re.compile(r"\(.*(Batch|Norm|MixUp|Mixup|CutMix|Contrast|Loss|Whiten).*\)")
_DRAWING_LAYERS = re.compile("BatchNorm|Dropout")


class _Still(Strategy):
    """Under manual optimization, it notes the losses and changes nothing."""

    def __init__(self, real: Strategy) -> None:
        super().__init__()
        self.configure(Hardware((real.device,)), real.precision)
        self.losses: list[Tensor] = []

    def manual_backward(self, loss: Tensor, run: Callable[[Tensor], None]) -> None:
        self.losses.append(loss)

    def optimizer_step(self, optimizer: torch.optim.Optimizer, **options: Any) -> bool:
        if closure := options.get("closure"):
            closure()
        return False


class SampleProbe(Replay):
    """`parts` is the number of batches that make an update, on all ranks together."""

    def __init__(self, recording: Recording, real: Strategy, parts: int, first_parameter: str) -> None:
        still = _Still(real)
        super().__init__(recording, still)
        self._manual_losses = still.losses
        self._parts = parts
        self._first_parameter = first_parameter
        #: The parts of the batch that have an entry for each sample, as a detector's images do.
        self._lists: list[Any] = []
        self._is_rough = "16" in real.precision.name
        self.findings: list[Finding] = []
        self.why_not: str | None = "no batch reached training_step."

    def step(self, training_step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._call = lambda batch: training_step(batch, *args[1:])
        self._batch = args[0]
        self._size, self._is_sure = self._count_samples()
        self._restore = _keeping_state(self.session.module)
        try:
            with torch.compiler.set_stance("force_eager"):  # Or a compiled function would compile the Trace.
                self.why_not = self._experiment()
        finally:
            del self._call, self._batch, self._restore, self._lists
        raise Stop

    def _experiment(self) -> str | None:
        module = self.session.module
        if self._size < 2:
            return "a batch has no tensor with two samples or more."
        if digest(self._batch) == digest(self._with_rows(torch.arange(self._size).roll(1))):
            return "all samples of the first batch are equal."
        modes = {layer: layer.training for layer in module.modules()}
        # In evaluation mode nothing is meant to depend on the batch. But some models give no loss in it.
        for is_evaluating in (True, False):
            for layer, mode in modes.items():
                layer.training = mode and not (is_evaluating or _DRAWING_LAYERS.search(type(layer).__name__))
            try:
                self.findings = list(self._find_leaks(is_evaluating))
            except Exception as error:
                reason = f"training_step raised {type(error).__name__} when samples were exchanged: {error}"
            else:
                self.findings += self._find_sum()
                return None
        return reason

    def _count_samples(self) -> tuple[int, bool]:
        """The batch's size, and whether it is certain which dimension holds the samples."""
        loader, batch = self.session.trainer.train_dataloader, self.session.data.batch
        shapes = [tensor.shape for tensor in tensors_in(self._batch) if tensor.dim()]
        size = (batch and batch.size) or getattr(loader, "batch_size", None)
        is_stacked = getattr(loader, "collate_fn", None) is default_collate
        parts = self._batch.values() if type(self._batch) is dict else self._batch
        if not is_stacked and type(self._batch) in (dict, list, tuple):
            self._lists = [part for part in parts if type(part) in (list, tuple) and len(part) == size]
        if self._lists:
            return len(self._lists[0]), False
        if not any(size in shape[:2] for shape in shapes):
            return (shapes[0][0] if shapes else 0), False
        is_square = any(shape[:2] == (size, size) for shape in shapes)
        return int(size or 0), is_stacked or not is_square

    def _with_rows(self, rows: Tensor) -> Any:
        def select(tensor: Tensor) -> Tensor:
            if self._size not in tensor.shape[:2]:
                return tensor.detach().clone()
            return tensor.detach().index_select(list(tensor.shape).index(self._size), rows.to(tensor.device))

        def select_in(part: Any) -> Any:
            if any(part is entries for entries in self._lists):
                return type(part)(map_batch(part[row], Tensor, Tensor.clone) for row in rows.tolist())
            return _with_list_rows(map_batch(part, Tensor, select), rows.tolist(), self._size)

        batch = self._batch
        if not self._lists:
            return select_in(batch)
        return type(batch)(
            {key: select_in(batch[key]) for key in batch} if type(batch) is dict else map(select_in, batch)
        )

    def _run(self, rows: Tensor, trace: Trace | None = None, seed: int = 0) -> tuple[Tensor, float]:
        """The step's losses on these rows of the batch, and the `num_items` that it has returned, or else 1."""
        session, batch = self.session, self._with_rows(rows)
        global_step = session.progress.global_step
        self._restore()
        self._manual_losses.clear()
        rng.seed_host(seed)
        if session.strategy.device.type != "cpu":
            getattr(torch, session.strategy.device.type).manual_seed(seed)
        with nullcontext() if trace is None else trace.recording():
            outputs = self._call(batch)
        session.progress.global_step = global_step
        losses = self._manual_losses or [loss for loss in [loss_in(outputs)] if loss is not None]
        items = float(outputs.get("num_items", 1)) if isinstance(outputs, Mapping) else 1.0
        return torch.tensor([float(loss.detach().sum()) for loss in losses], dtype=torch.float64), items

    # Leaks

    def _find_leaks(self, is_evaluating: bool) -> Iterator[Finding]:
        same = torch.arange(self._size)
        halves = [same % 2 == 0, same < self._size // 2]
        replaced = [same < 0, same < 0, *(mask for half in halves for mask in (half, ~half))]
        traces = [Trace(self.session.module) for _ in replaced]
        results = [
            self._run(same.roll(1).where(mask, same), trace) for mask, trace in zip(replaced, traces, strict=True)
        ]
        base, repeated, *totals = [losses * items for losses, items in results]
        losses, items = self._run(same.roll(1))
        # In a sum over samples, replacing some and replacing the others add up to replacing all.
        gaps = [first + second - base - losses * items for first, second in zip(totals[::2], totals[1::2], strict=True)]
        noise = (2e-2 if self._is_rough else 1e-5) * base.abs() + 10 * (repeated - base).abs()
        is_coupled = any((gap.abs() > noise).any() for gap in gaps)
        pairs = list(zip(traces[2::2], traces[3::2], strict=True))
        found = dependences(traces[0], traces[1], pairs, tolerance=5e-2 if self._is_rough else 1e-4)
        if finding := self._plain_leak(found, is_coupled, is_evaluating):
            yield finding if self._is_sure else _in_doubt(finding)
        elif is_coupled and (spread := next(filter(self._has_mixed_rows, found), None)):
            source = next((item for item in reversed(found[: found.index(spread) + 1]) if item.mixes), spread)
            if source.key[0] != "batch_norm" and not re.search(r"\(.*Norm.*\)", source.operation.layer):
                yield Finding(
                    "warning",
                    f"Samples leak into each other across the batch, in {_place(source)}.",
                    "In mixup or a contrastive loss that is meant. Otherwise check its dim and its inputs' shapes.",
                )
        elif is_coupled and self._parts > 1:
            yield Finding(
                "warning",
                "The loss is no mean over the samples, so the result depends on how an update is split into batches.",
                'If it is a mean over tokens or over weights, return {"loss": loss, "num_items": their_count}.',
            )

    def _plain_leak(self, found: list[Dependence], is_coupled: bool, is_evaluating: bool) -> Finding | None:
        """One that cannot be meant."""
        leak = "Samples leak into each other across the batch"
        for item in found:
            name, operation = item.key[0], item.operation
            if is_coupled and name in ("view", "reshape") and item.inputs[:1] == ["one"] and self._swaps(item):
                shapes = f"{list(operation.inputs[0][0])} to {list(operation.outputs[0][0])}"
                message = f"{leak}: {_place(item)} takes {shapes}, which moves values between samples."
                return Finding("error", message, "To exchange two dimensions, use transpose or permute.")
            if not item.mixes:
                continue
            if name in _NEVER_ACROSS or (name in _WEIGHTED and set(item.inputs[1:]) <= {"none"}):
                remedy = _NEVER_ACROSS.get(name, "Check the view or transpose before it.")
                return Finding("error", f"{leak}: {_place(item)} runs over the samples.", remedy)
            if name == "forward" and is_evaluating and self._has_mixed_rows(item, may_be_square=False):
                inside = found[: found.index(item) + 1]
                is_meant = any(other.mixes and _DELIBERATE.search(other.operation.layer) for other in inside)
                if is_coupled and not (is_meant or operation.has_drawn):
                    source = next(other for other in inside if other.mixes)
                    message = f"{leak}: also in evaluation mode, the output of {operation.layer} for one sample depends"
                    return Finding(
                        "error", f"{message} on the others. It begins with {_place(source)}.", _WRONG_DIMENSION
                    )
        return None

    def _swaps(self, item: Dependence) -> bool:
        """Whether a view puts the samples' dimension second in place of first, or the reverse."""
        before, after = item.operation.inputs[0][0][:2], item.operation.outputs[0][0][:2]
        if len(before) < 2 or len(after) < 2 or 1 in (*before, *after):
            return False
        first, second = (before, after) if before[0] == self._size else (after, before)
        # With the samples merged into the first dimension, the second may be a width that equals the batch size.
        may_be_merged = second[0] % self._size == 0 and second[0] != first[1]
        return first[0] == second[1] == self._size != second[0] and not may_be_merged

    def _has_mixed_rows(self, item: Dependence, may_be_square: bool = True) -> bool:
        """Whether a tensor that still has a row for each sample is mixed. A square one may hold pairs of samples."""
        shapes = [
            shape for (shape, _), kind in zip(item.operation.outputs, item.outputs, strict=False) if kind == "mixed"
        ]
        sizes = (self._size, 2 * self._size) if may_be_square else (self._size,)
        return any(shape and shape[0] in sizes and (may_be_square or shape != (self._size,) * 2) for shape in shapes)

    # A sum in place of a mean

    def _find_sum(self) -> Iterator[Finding]:
        """With 1, 2 and 4 copies of some samples a mean stays, a contrastive loss grows evenly, and a sum doubles."""
        rows = torch.arange(max(2, self._size // 4))
        try:
            for seed in range(3):  # Random draws may look like that once.
                one, two, four = (self._run(rows.repeat(copies), seed=seed)[0] for copies in (1, 2, 4))
                ratios = (four - two) / (two - one)
                if not (((two - one).abs() > 0.2 * one.abs()) & (ratios > 1.5) & (ratios < 2.7)).any():
                    return
        except Exception:  # The step takes only its own batch size.
            return
        message = "The loss is a sum over the batch, not a mean."
        remedy = "Use reduction='mean', or divide by the number of samples."
        if self._parts == 1:
            yield Finding("warning", f"{message} More devices or accumulation would change the result.", remedy)
            return
        finding = Finding(
            "error",
            f"{message} An update's {self._parts} batches are averaged, so the gradient of {self._first_parameter}, "
            f"like all others, is 1/{self._parts} of what one device gets from the same samples in one batch.",
            remedy,
        )
        yield finding if self._is_sure else _in_doubt(finding)


def _place(item: Dependence) -> str:
    name, line, _ = item.key
    if name == "forward":
        return line
    return f"{name.strip('_')} at {line}" + (f" in {item.operation.layer}" if item.operation.layer else "")


def _in_doubt(finding: Finding) -> Finding:
    doubt = "The loader does not tell where the samples are, so this takes them to be in the first dimension."
    return Finding("warning", f"{finding.message} {doubt}", finding.remedy)


def _with_list_rows(batch: Any, rows: list[int], size: int) -> Any:
    """The same for the lists in which a collate function leaves each sample's text."""
    if isinstance(batch, list | tuple) and len(batch) == size and all(isinstance(item, str) for item in batch):
        return type(batch)(batch[row] for row in rows)
    if type(batch) in (list, tuple):
        return type(batch)(_with_list_rows(item, rows, size) for item in batch)
    return {key: _with_list_rows(item, rows, size) for key, item in batch.items()} if type(batch) is dict else batch


def _keeping_state(module: nn.Module) -> Callable[[], None]:
    """Returns what puts back the counters, buffers and queues that a step may change. Modes stay as they are then."""
    layers = [layer for layer in module.modules() if not isinstance(layer, torch.jit.ScriptModule)]
    tables = [table for layer in layers for table in (vars(layer), *registries(layer))]
    saved = [(table, {name: value for name, value in table.items() if name != "training"}) for table in tables]
    values = [value for _, table in saved for value in table.values() if not isinstance(value, nn.Parameter)]
    tensors = [(value, value.detach().clone()) for value in values if type(value) is Tensor]
    lists = [(value, copy.copy(value)) for value in values if type(value) is list]
    generators = [(value, state) for value in values if (state := rng.state_of(value)) is not None]

    def restore() -> None:
        for table, before in saved:
            for name in table.keys() - before.keys() - {"training"}:
                del table[name]
            table.update(before)
        for tensor, before_values in tensors:
            tensor.data = before_values.clone()
        for items, before_items in lists:
            items[:] = before_items
        for generator, state in generators:
            rng.set_state(generator, state)

    return restore
