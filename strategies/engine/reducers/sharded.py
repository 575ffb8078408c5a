"""For ZeRO and full sharding: each gradient is reduced to the rank that will step its weight."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fulmen.strategies.comm.requests import RequestChannel
from fulmen.strategies.common.names import plain_name
from fulmen.strategies.common.torch_private import after_backward
from fulmen.strategies.engine.arriving_weights import ArrivingWeights
from fulmen.strategies.engine.buckets import Bucket, BucketQueue, BufferPool
from fulmen.strategies.engine.options import ShardingOptions
from fulmen.strategies.engine.owned_bucket import OwnedBucket
from fulmen.strategies.engine.placements.base import Placement
from fulmen.strategies.engine.reducers.base import Reducer, RunBackward
from fulmen.strategies.engine.run_state import RunState


class ShardedReducer(Reducer):
    """The placement supplies the buckets of split weights. Whole weights get an owner and a bucket here."""

    def __init__(
        self, run: RunState, options: ShardingOptions, placement: Placement, requests: RequestChannel, pool: BufferPool
    ) -> None:
        super().__init__(run)
        self._group = run.mesh.data
        self._options = options
        self._placement = placement
        self._requests = requests
        self._pool = pool
        self._queue = BucketQueue(requests, self._on_plain_backward)
        self._owned: list[OwnedBucket] = []
        self.bucket_of: dict[Tensor, OwnedBucket] = {}
        self.arriving = ArrivingWeights(run.module)
        #: Called with the whole parameters that have just got an owner. The stepper sets it.
        self.on_owners_assigned: Callable[[list[Tensor]], None] = lambda parameters: None
        #: From a checkpoint: the buckets that do not exist yet, each with its parameters, owner and `expected`.
        self._saved_buckets: list[tuple[list[Tensor], int, set[int]]] = []
        #: From a checkpoint too: the buckets for which a Schedule was learnt, and its state.
        self._saved_schedule: tuple[list[Any], list[Any]] | None = None
        #: This rank's share of the batch weights, under manual optimization.
        self._share = 1 / self._group.size
        self._is_training = False

    def setup_module(self) -> None:
        for bucket in self._placement.gradient_buckets():
            self._queue.watch(bucket)

    def setup_optimizers(self) -> None:
        self._is_training = self.run.exchange.can_defer = True
        self.run.exchange.depends_on_scale = self._options.reduce_dtype == torch.float16
        self.assign_owners(self._unowned_positions())

    def close(self, failed: bool) -> None:
        self.arriving.close(failed)
        if self.run.layout.blocks and not failed:  # another rank may still be running the module in a hook
            self._group.gather(None, "the end of the run")
        self._requests.close()
        self._queue.close(failed)
        self._pool.clear()
        if not failed:
            for bucket in self._owned:
                bucket.release()
        self.bucket_of = {}
        self._owned = []
        self._is_training = False

    # Backward passes

    def begin_batch(self, kind: str | None) -> None:
        if self._saved_schedule is not None and kind is not None:
            (names, state), self._saved_schedule = self._saved_schedule, None
            if names == self._bucket_names():
                self._requests.schedule.load_state_dict(state)
        self._requests.begin_batch(kind)
        for bucket in self._owned if kind is not None else ():
            bucket.unshared = None  # They are about to be cleared or added to.

    def show_gradients(self) -> None:
        self._queue.share_gradients(ends_update=False, is_read=True)

    def before_forward(self) -> None:
        if not torch.is_grad_enabled():
            self.arriving.wait()
        self._queue.free_cleared_gradients()

    def exchange(self, weight: float) -> float:
        total = self._sum_and_track(weight, "a training step")
        self._share = weight / total if total and self.run.manual else 1 / self._group.size
        return total

    def backward(self, loss: Tensor | None, run_backward: RunBackward, last: bool, is_weightless: bool) -> None:
        self._share = 1 / self._group.size  # the weight is in the loss already
        # A rank that keeps only its share of the gradients has no room to accumulate the others.
        reduces = last or not self._options.keeps_whole_gradients
        self._placement.begin_backward()
        self._begin_backward(reduces, is_weightless)
        is_unusual = self.run.exchange.is_deferred and any(map(OwnedBucket.has_unexpected_gradients, self._owned))
        if loss is not None:
            self._watch_backward(loss, run_backward)
        self._end_backward(reduces, last, is_unusual)

    def manual_backward(self, loss: Tensor, run_backward: RunBackward) -> None:
        self._begin_manual_backward()
        run_backward(loss)
        self._end_backward()

    def _on_plain_backward(self) -> None:
        """The user has called `loss.backward()`."""
        self._begin_manual_backward()
        after_backward(self._end_backward)

    def _begin_manual_backward(self) -> None:
        self._sum_and_track(0, "a backward pass")
        self._placement.begin_backward()
        self._begin_backward()

    def _begin_backward(self, reduces: bool = True, drops_nan: bool = False) -> None:
        self.arriving.wait()
        self._queue.follow_parameters()
        self._queue.begin(self._share, reduces=reduces, drops_nan=drops_nan)

    def _end_backward(self, reduces: bool = True, ends_update: bool = True, is_unusual: bool = False) -> None:
        queue, exchange = self._queue, self.run.exchange
        is_deferred = exchange.is_deferred
        queue.end()
        has_copies = self._placement.end_backward()
        if not (reduces or is_deferred):
            return
        if is_deferred:
            is_unusual = has_copies or is_unusual or self.has_untracked_parameters()
        usages = [queue.usage()]
        if not exchange.finish(usages[0], is_unusual):
            if is_deferred:
                self.track_parameters()
            usages = self._group.gather(queue.usage(), "the end of a backward pass")
        if reduces:
            queue.finish(usages)
            queue.share_gradients(ends_update, exchange.total.reads_gradients)
            self._placement.finish_backward()

    def flush(self) -> None:
        buckets = self._queue.buckets
        set_by_hand = {(number, index) for number, bucket in enumerate(buckets) for index in bucket.assigned_by_user()}
        has_work = bool(set_by_hand) or any(bucket.is_pending for bucket in buckets) or self.has_untracked_parameters()
        if self._group.any(has_work, "an optimizer step"):
            self.track_parameters()
            on_any_rank = sorted(set().union(*self._group.gather(set_by_hand, "an optimizer step")))
            self._begin_backward()
            self._move_into_buckets(on_any_rank)
            self._end_backward()

    def _move_into_buckets(self, slots: list[tuple[int, int]]) -> None:
        """Take gradients out of `grad`. A slot is a bucket's number and a parameter's index in that bucket."""
        parameters = [self._queue.buckets[number].parameters[index] for number, index in slots]
        gradients = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None
        for (number, index), gradient in zip(slots, gradients, strict=True):
            if gradient is not None:
                self._queue.add(number, index, gradient, self._share)

    # Owners. The ranks name a parameter by its position in `RunState.optimized_parameters`.

    def track_parameters(self) -> None:
        self._sum_and_track(0, "a training step")

    def has_untracked_parameters(self) -> bool:
        return self._is_training and bool(self._unowned_positions())

    def _sum_and_track(self, weight: float, tag: str) -> float:
        """The sum of the ranks' weights. The same message says whether any parameter needs an owner."""
        unowned = self._unowned_positions()
        weights, counts = zip(*self._group.gather_numbers([weight, len(unowned)], tag), strict=True)
        self.assign_owners(sorted(set().union(*self._group.gather(unowned, tag))) if any(counts) else [])
        return sum(weights)

    def _unowned_positions(self) -> list[int]:
        return [
            position
            for position, parameter in enumerate(self.run.optimized_parameters())
            if self.needs_owner(parameter) and (parameter.requires_grad or parameter.grad is not None)
        ]

    def needs_owner(self, parameter: Tensor) -> bool:
        return parameter not in self.bucket_of and not self.run.layout.is_split(parameter)

    def assign_owners(self, positions: list[int]) -> None:
        """Every rank must pass the same positions."""
        if self._saved_buckets:
            self._add_saved_buckets()
        if not positions:
            return
        optimized, layout = self.run.optimized_parameters(), self.run.layout
        new = list(filter(self.needs_owner, dict.fromkeys(optimized[position] for position in positions)))
        for parameters in layout.assign_buckets(new, self._options.bucket_bytes):
            self._add_bucket(parameters)
        self.on_owners_assigned(new)

    def _add_bucket(self, parameters: list[Tensor]) -> Bucket:
        owner = self.run.layout.owner(parameters[0])
        assert owner is not None
        bucket = OwnedBucket(
            parameters,
            owner,
            all_ranks_keep=self._options.keeps_whole_gradients,
            reduce_dtype=self._options.reduce_dtype,
            pool=self._pool,
            channel=self._group.channel(),
        )
        self._owned.append(bucket)
        self.bucket_of.update(dict.fromkeys(parameters, bucket))
        number = self._queue.watch(bucket)
        self._move_into_buckets([(number, index) for index in range(len(parameters))])
        return bucket

    # Checkpoints. A sum's rounding depends on the bucket's owner, and on the gradient after which the bucket is sent.

    def state_dict(self) -> dict[str, Any]:
        names: dict[Tensor, str] = {value: plain_name(name) for name, value in self.run.module.named_parameters()}
        present = [
            (bucket.parameters, bucket.owner if isinstance(bucket, OwnedBucket) else None, bucket.expected)
            for bucket in self._queue.buckets
        ]
        return {
            "buckets": [
                ([names.get(parameter) for parameter in parameters], owner, sorted(expected))
                for parameters, owner, expected in (*present, *self._saved_buckets)
            ],
            "schedule": self._saved_schedule or (self._bucket_names(), self._requests.schedule.state_dict()),
            "unrounded": self._placement.unrounded_weights(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        by_name = {plain_name(name): parameter for name, parameter in self.run.module.named_parameters()}
        present = {tuple(map(id, bucket.parameters)): bucket for bucket in self._queue.buckets}
        for names, owner, expected in state.get("buckets", []):
            parameters: list[Tensor] = [by_name[name] for name in names if name in by_name]
            if len(parameters) < len(names):
                continue
            if (bucket := present.get(tuple(map(id, parameters)))) is not None:
                bucket.expected = set(expected)
            elif owner is not None and len({(parameter.dtype, parameter.device) for parameter in parameters}) == 1:
                self._saved_buckets.append((parameters, owner, set(expected)))
        self._saved_schedule = state.get("schedule")
        self._placement.keep_unrounded(state.get("unrounded", []))

    def _bucket_names(self) -> list[Any]:
        """What the numbers in a Schedule stand for."""
        names: dict[Tensor, str] = {value: plain_name(name) for name, value in self.run.module.named_parameters()}
        buckets = [bucket.parameters for bucket in self._queue.buckets]
        return [self._options.keeps_whole_gradients, *([names.get(weight) for weight in bucket] for bucket in buckets)]

    def _add_saved_buckets(self) -> None:
        """Those of layers that the saved run had unfrozen, once a resume has put the layers into their optimizers."""
        optimized, layout = set(self.run.optimized_parameters()), self.run.layout
        saved, self._saved_buckets = self._saved_buckets, []
        new = []
        for parameters, owner, expected in saved:
            if not all(map(self.needs_owner, parameters)):
                continue
            if not optimized.issuperset(parameters):
                self._saved_buckets.append((parameters, owner, expected))
                continue
            layout.assign_owner(parameters, owner)
            layout.buckets.append(parameters)
            self._add_bucket(parameters).expected = expected
            new += parameters
        if new:
            self.on_owners_assigned(new)
