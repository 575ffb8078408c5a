"""ZeRO stages 1 and 2: each whole parameter has one owner, which alone keeps its optimizer state and steps it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fulmen.strategies.comm.devices import Hardware
from fulmen.strategies.common import names as state
from fulmen.strategies.common.errors import ConfigurationError, rank_zero_info
from fulmen.strategies.common.memory import size_text, state_copies
from fulmen.strategies.common.optimizers import parameters_of, states_of, swapped_parameters
from fulmen.strategies.distributed import DistributedStrategy
from fulmen.strategies.engine import optimizer_checks
from fulmen.strategies.engine.bucket_reducer import Reducer, Scratch
from fulmen.strategies.engine.masters import Masters
from fulmen.strategies.engine.owned_bucket import OwnedBucket, partition_into_buckets
from fulmen.strategies.engine.precision import Precision
from fulmen.strategies.engine.shards import Slicing, share_owned


class ShardedStrategy(DistributedStrategy):
    """Stage 1 shards the optimizer state, and stage 2 the gradients too.

    `reduce_dtype` sends gradients in 16 bits. `master_weights`, with precision "bf16-true" or "16-true", keeps a
    float32 copy of each weight at its owner, which is what the optimizer steps. With `cpu_offload`, the optimizer's
    state and its step are on the host.
    """

    def __init__(
        self,
        stage: int = 2,
        *,
        bucket_cap_mb: float = 25,
        reduce_dtype: torch.dtype | None = None,
        master_weights: bool = False,
        cpu_offload: Any = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if stage not in (1, 2):
            raise ConfigurationError(f"stage={stage!r} is not valid. Give 1 or 2; stage 3 is FSDPStrategy.")
        if reduce_dtype not in (None, torch.bfloat16, torch.float16):
            raise ConfigurationError(
                f"reduce_dtype={reduce_dtype!r} is not valid. Give torch.bfloat16 or torch.float16."
            )
        self.stage, self.bucket_cap_mb, self.reduce_dtype = stage, bucket_cap_mb, reduce_dtype
        self.master_weights = master_weights
        self.cpu_offload = bool(getattr(cpu_offload, "offload_params", cpu_offload))  # Lightning takes a CPUOffload too
        self._masters = Masters(widens=master_weights, on_host=self.cpu_offload)
        self._owners: dict[Tensor, OwnedBucket] = {}
        self._reducer: Reducer = None  # type: ignore[assignment]
        self._share = 1.0
        self._is_stepping = False
        self._updated: list[Tensor] = []

    def configure(self, hardware: Hardware, precision: Precision) -> None:
        super().configure(hardware, precision)
        if self.master_weights and precision.name not in ("bf16-true", "16-true"):
            raise ConfigurationError(
                f"master_weights goes with 16-bit weights, but under precision={precision.name!r} the weights are "
                "their own masters. Use precision='bf16-true' or '16-true'."
            )

    def setup_module(self, module: nn.Module) -> None:
        self._scratch, self._loads = Scratch(), [0] * self.group.size
        self._reducer = Reducer(self.group, self._begin_manual_backward, self._after_backward)
        self._share, self.slicing = 1 / self.group.size, self.choose_slicing()
        self.group.services["reduce"] = self._reducer.launch
        super().setup_module(module)

    def choose_slicing(self) -> Slicing:
        return Slicing(self.group.size, self.group.rank)

    def place_module(self) -> None:
        if self.master_weights:
            self.group.broadcast_tensors(self.module.parameters())
            self._masters.remember(self.module)
        super().place_module()

    def setup_optimizers(self, optimizers: list[Optimizer], manual: bool) -> None:
        super().setup_optimizers(optimizers, manual)
        optimizer_checks.refuse_sparse_optimizers(optimizers)
        if self.group.size > 1:
            optimizer_checks.refuse_whole_model_optimizers(optimizers)
            if self.stage == 2:
                optimizer_checks.refuse_local_clipping(self.module)
        if self.master_weights and self.precision.name == "16-true":
            self.use_loss_scaling(unscales=False)  # float16 gradients would underflow again
        self._adopt(self._unowned())
        self._masters.keep(
            lambda parameter: parameter in self._owners and self._owners[parameter].is_owner, self.device
        )
        if self.cpu_offload:
            self._report_offload()
        self._checked_steps = 0
        if manual:  # a step may call the bare optimizer
            bare = ExitStack()
            for optimizer in optimizers:
                self.around_bare_step(optimizer, lambda each: self._enter_bare_step(each, bare), bare.close)

    def _report_offload(self) -> None:
        on_host = 0
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                stepped = (self.stepped_tensor(optimizer, each) for each in group["params"] if each.requires_grad)
                own = sum(each.nbytes for each in stepped if each is not None)
                on_host += own * (2 + state_copies(optimizer, group))  # with the weights and their gradients
        whole = sum(each.nbytes for each in self.replicated_tensors())
        rank_zero_info(
            f"Offload: expect {size_text(on_host)} of host memory on this rank, no disk, and {size_text(whole)} of "
            f"whole weights on {self.device}. Gradient buckets, running blocks and activations come on top."
            + " The model computes on the CPU, so this saves nothing."
            * (self.device.type == "cpu")
        )

    def teardown(self, failed: bool) -> None:
        self.group.services.clear()
        self._updated = []
        owners = {parameter: bucket.owner for parameter, bucket in self._owners.items()}
        if self._reducer is not None:
            self._reducer.close()
        for bucket in () if failed else dict.fromkeys(self._owners.values()):
            bucket.release()
        self._owners, self._reducer, self._scratch = {}, None, Scratch()  # type: ignore[assignment]
        super().teardown(failed)
        if self.master_weights and not failed:
            self._masters.put_back(self.module, owners, self.group)
        self._masters.clear()

    # Gradients

    def run_step(self, step: Callable[..., Any], *args: Any) -> Any:
        self._before_step()
        return super().run_step(step, *args)

    def exchange(self, weight: float) -> float:
        total = sum(self._meet(weight, "a training step"))
        self._share = (weight / total if total else 0.0) if self.manual else 1 / self.group.size
        return total

    def backward(self, loss: Tensor | None, scale: float, run: Callable[[Tensor], None], last: bool) -> None:
        self._reducer.begin(self._share, reduces=last or self.stage == 2, drops_nan=scale == 0)
        super().backward(loss, scale, run, last)
        self._reducer.end()

    def manual_backward(self, loss: Tensor, run: Callable[[Tensor], None]) -> None:
        self._begin_manual_backward()
        super().manual_backward(loss, run)
        self._reducer.end()

    def finish_gradients(self, optimizer: Optimizer) -> None:
        if self.manual:
            self._reduce_assigned_gradients()
        super().finish_gradients(optimizer)

    def gradient_norm(self, optimizer: Optimizer) -> Tensor:
        dtype = torch.promote_types(self.precision.weight_dtype or torch.float32, torch.float32)  # equal on all ranks
        gradients = self.counted_gradients(optimizer)
        norms = [torch.linalg.vector_norm(each, dtype=_wide(each)).to(self.device, dtype) for each in gradients]
        squares = torch.stack(norms).square().sum() if norms else torch.zeros((), dtype=dtype, device=self.device)
        self.group.sum_tensors([squares])
        return squares.sqrt()

    def counted_gradients(self, optimizer: Optimizer) -> list[Tensor]:
        """This rank's gradients, such that all ranks together have each value once."""
        owned = (each for each in parameters_of(optimizer) if each in self._owners and self._owners[each].is_owner)
        return [parameter.grad for parameter in owned if parameter.grad is not None]

    def _begin_manual_backward(self) -> None:
        self._meet(None, "a backward pass")
        self._reducer.begin(self._share)

    def _before_step(self) -> None:
        self._reducer.trim()

    def _after_backward(self) -> None:
        """For a subclass."""

    def _reduce_assigned_gradients(self) -> None:
        """Gradients that the step computed by itself and stored in `grad`."""
        buckets = self._reducer.buckets
        own = {(n, i) for n, each in enumerate(buckets) if isinstance(each, OwnedBucket) for i in each.assigned()}
        assigned = sorted(set().union(*self._meet(own, "an optimizer step")))
        if self.group.any(bool(assigned) or any(each.is_pending for each in buckets), "an optimizer step"):
            self._reducer.begin(self._share)
            self._take_gradients(assigned)
            self._reducer.end()

    def _take_gradients(self, places: list[tuple[int, int]]) -> None:
        parameters = [self._reducer.buckets[number].parameters[index] for number, index in places]
        gradients = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None
        for (number, index), gradient in zip(places, gradients, strict=True):
            if gradient is not None:
                self._reducer.add(number, index, gradient, self._share)

    # Ownership

    def _unowned(self) -> list[int]:
        """The positions, over all optimizers, of parameters that are being trained and have no owner yet."""
        return [
            position
            for position, parameter in enumerate(self._all_parameters())
            if (parameter.requires_grad or parameter.grad is not None)
            and parameter not in self._owners
            and self.needs_owner(parameter)
        ]

    def needs_owner(self, parameter: Tensor) -> bool:
        return True

    def _all_parameters(self) -> list[Tensor]:
        return [parameter for optimizer in self.optimizers for parameter in parameters_of(optimizer)]

    def _meet(self, value: Any, at: str) -> list[Any]:
        """Gather `value`, and find owners for parameters that were unfrozen or added to an optimizer on any rank."""
        messages = self.group.gather((value, self._unowned()), at)
        self._adopt(sorted({position for _, positions in messages for position in positions}))
        return [theirs for theirs, _ in messages]

    def _adopt(self, positions: list[int]) -> None:
        if not positions:
            return
        everything = self._all_parameters()
        new = list(dict.fromkeys(everything[position] for position in positions))
        for owner, parameters in partition_into_buckets(new, self._loads, self.bucket_cap_mb * 2**20):
            bucket = OwnedBucket(
                parameters,
                owner,
                self.group.rank,
                everyone_keeps=self.stage == 1,
                traffic_dtype=self.reduce_dtype,
                scratch=self._scratch,
                channel=self.group.channel(),
            )
            self._owners.update(dict.fromkeys(parameters, bucket))
            self._reducer.watch(bucket, parameters)
            self._take_gradients([(len(self._reducer.buckets) - 1, index) for index in range(len(parameters))])
            for parameter in parameters:
                if bucket.is_owner:
                    self._masters.add(parameter)
                for optimizer in self.optimizers:
                    self._trim_state(optimizer, parameter)

    def _trim_state(self, optimizer: Optimizer, parameter: Tensor) -> None:
        """Some optimizers, such as Adagrad, make their state before the first step."""
        states, local = states_of(optimizer), self.stepped_tensor(optimizer, parameter)
        if local is None:
            states.pop(parameter, None)
        elif parameter in states:
            states[parameter] = self.local_state(optimizer, parameter, states[parameter])
            for key, value in states[parameter].items():
                if isinstance(value, Tensor) and value.dtype == parameter.dtype and key != "step":
                    states[parameter][key] = value.to(local.device, local.dtype)

    # The optimizer step

    def stepped_tensor(self, optimizer: Optimizer, parameter: Tensor) -> Tensor | None:
        """What the optimizer steps on this rank in place of `parameter`, if anything."""
        is_owner = parameter in self._owners and self._owners[parameter].is_owner
        return self._masters.get(parameter, parameter) if is_owner else None

    def local_state(self, optimizer: Optimizer, parameter: Tensor, whole: dict[str, Any]) -> dict[str, Any]:
        """The part of a parameter's optimizer state that belongs to `stepped_tensor`."""
        return whole

    def step(self, optimizer: Optimizer, **options: Any) -> None:
        with self._stepping(optimizer):
            optimizer.step(**options)

    def optimizer_step(self, optimizer: Optimizer, **options: Any) -> bool:
        closure = options.pop("closure", None)
        if closure is not None:  # first, while the optimizer still shows all its parameters
            with torch.enable_grad():
                closure()
        return super().optimizer_step(optimizer, **options)

    def updated_parameters(self, optimizer: Optimizer) -> list[Tensor]:
        return self._updated

    def _enter_bare_step(self, optimizer: Optimizer, stack: ExitStack) -> None:
        if not self._is_stepping:
            self._reduce_assigned_gradients()
            stack.enter_context(self._stepping(optimizer))

    @contextmanager
    def _stepping(self, optimizer: Optimizer) -> Iterator[None]:
        parameters, self._is_stepping = parameters_of(optimizer), True
        try:
            with self._masters.stepping(parameters, self.gradient_scale), self._showing_local(optimizer):
                yield
        finally:
            self._is_stepping = False
        if self._checked_steps < 3 * len(self.optimizers):
            self._checked_steps += 1
            optimizer_checks.compare_settings(optimizer, self.group)
        own = [at for at, each in enumerate(parameters) if each in self._owners and each.grad is not None]
        self._updated = [parameters[at] for at in set().union(*self.group.gather(own, "an optimizer step"))]
        buckets = dict.fromkeys(self._owners[each] for each in parameters if each in self._owners)
        for parameter in self._owners.keys() & parameters:
            self._owners[parameter].reduced.discard(parameter)
        for work in [bucket.send_weights() for bucket in buckets]:
            work.wait()

    def _showing_local(self, optimizer: Optimizer) -> AbstractContextManager[None]:
        """Inside, the user's optimizer has only this rank's tensors."""
        parameters = parameters_of(optimizer)
        return swapped_parameters(optimizer, {each: self.stepped_tensor(optimizer, each) for each in parameters})

    # State

    def module_state(self) -> dict[str, Any]:
        weights = super().module_state()
        if self.master_weights and self._owners:
            weights.update(self._masters.state(self.module, self.group))
        return weights

    def load_module_state(self, weights: dict[str, Any], strict: bool) -> None:
        super().load_module_state(weights, strict)
        self._masters.load(self.module, weights)

    def sliced_states(self, optimizer: Optimizer) -> dict[str, Any]:
        """By name, the optimizer state of parameters of which every rank steps a part."""
        return {}

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        saved, sliced = super().optimizer_state(optimizer), self.sliced_states(optimizer)
        merged = share_owned({name: own for name, own in saved["state"].items() if name not in sliced}, self.group)
        merged.update(sliced)
        names = state.parameter_names(self.module, optimizer)
        return {**saved, "state": {name: merged[name] for name in names if name in merged}}

    def load_optimizer_state(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        saved = state.in_own_order(self.module, optimizer, saved)
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        parameters = dict(zip(keys, parameters_of(optimizer), strict=True))
        # A layer that was trained and then frozen has state, so it needs an owner.
        with_state = {parameters[key] for key in saved["state"] if key in parameters} - self._owners.keys()
        self._adopt(
            [at for at, each in enumerate(self._all_parameters()) if each in with_state and self.needs_owner(each)]
        )
        own = {key for key, parameter in parameters.items() if self.stepped_tensor(optimizer, parameter) is not None}
        groups = [
            {**group, "params": [key for key in group["params"] if key in own]} for group in saved["param_groups"]
        ]
        states = {
            key: state.in_memory(self.local_state(optimizer, parameters[key], whole))
            for key, whole in saved["state"].items()
            if key in own
        }
        with self._showing_local(optimizer):
            optimizer.load_state_dict({**saved, "state": states, "param_groups": groups})


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
