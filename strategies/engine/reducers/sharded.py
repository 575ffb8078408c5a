"""For ZeRO and full sharding: each gradient is reduced to the rank that will step its weight."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fulmen.strategies.comm.requests import RequestChannel
from fulmen.strategies.common.names import plain_name
from fulmen.strategies.common.torch_private import after_backward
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
        self._queue = BucketQueue(self._group, requests, self._on_plain_backward)
        self.bucket_of: dict[Tensor, OwnedBucket] = {}
        #: Called with the whole parameters that have just got an owner. The stepper sets it.
        self.on_owners_assigned: Callable[[list[Tensor]], None] = lambda parameters: None
        #: From a checkpoint: the buckets that do not exist yet, each with its parameters, owner and `expected`.
        self._saved_buckets: list[tuple[list[Tensor], int, set[int]]] = []
        #: This rank's share of the batch weights, under manual optimization.
        self._share = 1 / self._group.size

    def setup_module(self) -> None:
        for bucket in self._placement.gradient_buckets():
            self._queue.watch(bucket)

    def setup_optimizers(self) -> None:
        self.assign_owners(self._unowned_positions())

    def close(self, failed: bool) -> None:
        if self.run.layout.blocks and not failed:  # another rank may still be running the module in a hook
            self._group.gather(None, "the end of the run")
        self._requests.close()
        self._queue.close()
        self._pool.clear()
        if not failed:
            for bucket in dict.fromkeys(self.bucket_of.values()):
                bucket.release()
        self.bucket_of = {}

    # Backward passes

    def before_forward(self) -> None:
        self._queue.free_cleared_gradients()

    def exchange(self, weight: float) -> float:
        total = sum(self._gather_and_track(weight, "a training step"))
        self._share = weight / total if total and self.run.manual else 1 / self._group.size
        return total

    def backward(self, loss: Tensor | None, run_backward: RunBackward, last: bool, is_weightless: bool) -> None:
        self._share = 1 / self._group.size  # the weight is in the loss already
        # A rank that keeps only its share of the gradients has no room to accumulate the others.
        reduces = last or not self._options.keeps_whole_gradients
        self._placement.sync_gradients()
        self._queue.begin(self._share, reduces=reduces, drops_nan=is_weightless)
        if loss is not None:
            run_backward(loss)
        self._end_backward()

    def manual_backward(self, loss: Tensor, run_backward: RunBackward) -> None:
        self._begin_manual_backward()
        run_backward(loss)
        self._end_backward()

    def _on_plain_backward(self) -> None:
        """The user has called `loss.backward()`."""
        self._begin_manual_backward()
        after_backward(self._end_backward)

    def _begin_manual_backward(self) -> None:
        self._gather_and_track(None, "a backward pass")
        self._placement.sync_gradients()
        self._queue.begin(self._share)

    def _end_backward(self) -> None:
        self._queue.end()
        self._placement.reshard()

    def flush(self) -> None:
        buckets = self._queue.buckets
        set_by_hand = {(number, index) for number, bucket in enumerate(buckets) for index in bucket.assigned_by_user()}
        on_any_rank = sorted(set().union(*self._gather_and_track(set_by_hand, "an optimizer step")))
        if self._group.any(bool(on_any_rank) or any(bucket.is_pending for bucket in buckets), "an optimizer step"):
            self._queue.begin(self._share)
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
        self._gather_and_track(None, "a training step")

    def _gather_and_track(self, value: Any, tag: str) -> list[Any]:
        """Every rank's `value`. The parameters that need an owner travel in the same message."""
        messages = self._group.gather((value, self._unowned_positions()), tag)
        self.assign_owners(sorted({position for _, positions in messages for position in positions}))
        return [received for received, _ in messages]

    def _unowned_positions(self) -> list[int]:
        return [
            position
            for position, parameter in enumerate(self.run.optimized_parameters())
            if (parameter.requires_grad or parameter.grad is not None) and self.needs_owner(parameter)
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
            ]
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
