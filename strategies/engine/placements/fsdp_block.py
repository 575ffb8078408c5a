"""One block under full sharding, whose weights are gathered while it computes, forward or backward.

Its parameters are then given the gathered memory (see split_tensor.py).
"""

from __future__ import annotations

import math
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fulmen.strategies.common import torch_private
from fulmen.strategies.engine.placements.block_calls import intercept_calls, tensors_in, without_views
from fulmen.strategies.engine.placements.escaped_views import ViewSearch
from fulmen.strategies.engine.placements.sharded_weights import ShardedWeights
from fulmen.strategies.engine.placements.whole_copies import WholeCopies

#: How many containers and objects deep a block's results are looked for.
_SEARCH_DEPTH = 5


@dataclass(eq=False)
class _Call:
    """One forward pass through a block."""

    block: FSDPBlock
    may_round: bool
    #: Autograd numbers its nodes as it makes them. Those of this call begin here.
    first_node: int


class BackwardCalls:
    """The calls that a backward pass is going through.

    Autograd runs its newest nodes first. So when it comes to a node, it has left every call that began after that node.
    """

    def __init__(self) -> None:
        #: With the number of the backward pass that each is part of. Passes nest under reentrant checkpointing.
        self._open: dict[_Call, int] = {}
        #: A gradient penalty builds a second graph on the gathered weights, so these stay until `close`.
        self._pinned: set[_Call] = set()

    def enter(self, call: _Call, node: int, _gradient: Tensor) -> None:
        backward_pass = torch_private.backward_pass_number()
        if backward_pass not in self._open.values():
            torch_private.after_backward(partial(self._leave, backward_pass, -1))
        self._leave(backward_pass, node)
        if call in self._open or call in self._pinned:
            return
        call.block.acquire(call.may_round)
        if torch.is_grad_enabled():
            self._pinned.add(call)
        else:
            self._open[call] = backward_pass

    def _leave(self, backward_pass: int, node: int) -> None:
        for call in [call for call, number in self._open.items() if number == backward_pass and call.first_node > node]:
            del self._open[call]
            call.block.release()

    def close(self) -> None:
        for call in (*self._open, *self._pinned):
            call.block.release()
        self._open.clear()
        self._pinned.clear()


class FSDPBlock:
    """`parameters` are some or all of `weights`. With `keeps_weights`, they stay gathered for the backward pass."""

    def __init__(
        self,
        module: nn.Module,
        parameters: list[Tensor],
        weights: ShardedWeights,
        copies: WholeCopies,
        backward_calls: BackwardCalls,
        keeps_weights: bool,
    ) -> None:
        self.module = module
        self.parameters = parameters
        self._weights = weights
        self._copies = copies
        self._backward_calls = backward_calls
        self._keeps_weights = keeps_weights
        index_of = {parameter: index for index, parameter in enumerate(weights.parameters)}
        self._indices = [index_of[parameter] for parameter in parameters]
        self.split_of = {parameter: weights.splits[index_of[parameter]] for parameter in parameters}
        self._view_search = ViewSearch(parameters)
        #: The forward passes that are running, and how many passes in either direction need the weights.
        self._calls: list[_Call] = []
        self._users = 0
        self.is_running = False
        self.undo = ExitStack()
        intercept_calls(module, parameters, self, self.undo)

    def begin_forward(self) -> None:
        if self._copies.touched:
            self._copies.free_unused()
        may_round = self._copies.may_round
        self.acquire(may_round)
        self._calls.append(_Call(self, may_round, torch_private.next_node_number()))
        if len(self._calls) == 1:
            self._view_search.begin()

    def end_forward(self, output: Any) -> Any:
        """This is called after an error too."""
        if not self._calls:
            return output
        for view in self._view_search.find():
            self.split_of[torch_private.base_of(view)].keep_view(view)
        output = without_views(output)
        if self.watch(output) + 1 < torch_private.next_node_number():  # It has computed more than it shows.
            self.watch(_held_by([output, *map(vars, self.module.modules())], _SEARCH_DEPTH))
        self._calls.pop()
        self.release(keeps=self._keeps_weights and torch.is_grad_enabled())
        return output

    def watch(self, output: Any) -> float:
        """Gather when the backward pass reaches `output`. Returns the number of the newest node that is now watched."""
        if not (self._calls and torch.is_grad_enabled()):
            return math.inf
        call = self._calls[-1]
        newest = call.first_node - 1
        for tensor in tensors_in(output):
            if tensor.grad_fn is not None and (node := torch_private.node_number(tensor)) >= call.first_node:
                tensor.register_hook(partial(self._backward_calls.enter, call, node))
                newest = max(newest, node)
        return newest

    def acquire(self, may_round: bool) -> None:
        weights = self._weights
        weights.acquire(may_round)
        self._users += 1
        if not self.is_running:
            self.is_running = True
            assert weights.rounded is not None
            with torch_private.plain_computation(), torch_private.without_torch_function():
                for index in self._indices:
                    weights.splits[index].enter_block(weights.wholes[index], is_rounded=index in weights.rounded)

    def release(self, keeps: bool = False) -> None:
        self._users -= 1
        if not self._users:
            self.is_running = False
            for split in self.split_of.values():
                split.leave_block()
        self._weights.release(keeps)


def _held_by(value: Any, depth: int) -> list[Tensor]:
    """The tensors in `value` and in the attributes of its objects, such as a distribution's mean."""
    if isinstance(value, Tensor):
        return [value] if type(value) is Tensor else []
    if not depth or isinstance(value, nn.Module):
        return []
    members = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", ())
    members = members.values() if isinstance(members, dict) else members
    return [tensor for member in members for tensor in _held_by(member, depth - 1)]
