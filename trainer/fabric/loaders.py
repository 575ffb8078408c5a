"""A Fabric's loaders, and what the batch at hand weighs."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fulmen.data import seeding
from fulmen.data.iterable import not_exact
from fulmen.data.stream import BatchStream
from fulmen.fabric.proxies import Proxy
from fulmen.strategies import Strategy
from fulmen.strategies.comm.fillers import FillerVote
from fulmen.strategies.common import rng
from fulmen.strategies.common.errors import ConfigurationError
from fulmen.strategies.common.tree import move_to_device


class Batches:
    """What a Fabric knows of the batch at hand: its size, and whether it is a filler."""

    def __init__(self, strategy: Strategy) -> None:
        self.strategy = strategy
        #: The weight of the newest batch of each running loop, the innermost last.
        self.weights: dict[object, float] = {}
        #: The loop that began or gave a batch last. It may have ended since.
        self.latest: object = None
        #: The ranks were seeded alike, and have not been set apart yet.
        self.draws_alike = False
        self._at_forward: float | None = None

    @property
    def is_filler(self) -> bool:
        return self._newest() == 0

    @property
    def is_left_out(self) -> bool:
        """Of collectives. What follows an inner loop, such as a validation, is about that loop's real batches."""
        return self.weights.get(self.latest) == 0

    def _newest(self) -> float:
        return next(reversed(self.weights.values()), 1.0)

    def note_forward(self) -> None:
        """A loop may fetch its next batch between the forward and the backward pass."""
        self.separate_random_states()
        if torch.is_grad_enabled():
            self._at_forward = self._newest()

    def take_weight(self, num_items: float | Tensor | None) -> float:
        weight, self._at_forward = self._newest() if self._at_forward is None else self._at_forward, None
        if num_items is not None and not 0 <= float(num_items) < math.inf:
            raise ConfigurationError(
                f"num_items={num_items} is not valid. Give the count that the loss is a mean over."
            )
        return weight if num_items is None or not weight else float(num_items)

    def compare_random_states(self) -> None:
        self.draws_alike = seeding.is_shared(self.strategy.group, self.strategy.device)

    def separate_random_states(self) -> None:
        """Only when the loop begins: until then the script may split its data, which all ranks must do alike."""
        if self.draws_alike:
            seeding.separate_ranks(self.strategy.group, self.strategy.device)
            self.draws_alike = False


@dataclass
class _Place:
    epochs_begun: int = 0
    #: The batches that the running pass has given on all ranks together, or 0 between passes.
    position: int = 0
    #: The position at which the next pass begins, after a checkpoint has been loaded.
    resume_at: int = 0


class FabricLoader(Proxy):
    """Each pass is an epoch of the Trainer's stream. A rank out of data gets a filler only if the loop communicates."""

    def __init__(self, loader: Any, batches: Batches, split: bool, moves: bool) -> None:
        stream = BatchStream(loader, "train_dataloader", 1.0, batches.strategy.group, split=split)
        vars(self).update(_inner=loader, _batches=batches, _stream=stream, _moves=moves, _place=_Place())

    def __len__(self) -> int:
        if self._stream.length == math.inf:
            raise TypeError("This loader has no length.")
        return self._stream.length

    def __iter__(self) -> Iterator[Any]:
        place, batches, strategy, loop = self._place, self._batches, self._batches.strategy, object()
        epoch, start = place.epochs_begun, place.resume_at
        place.epochs_begun, place.position, place.resume_at = epoch + 1, start, 0
        batches.latest = loop
        batches.separate_random_states()
        with rng.isolated(strategy.device) if start else nullcontext():
            rounds = self._stream.batches(epoch, start)
        filler_vote = FillerVote(strategy.group, always=False)
        try:
            for turn in rounds:
                place.position += turn.global_batches
                if filler_vote.begin(turn.is_filler, turn.filler_source_rank is not None):
                    batches.weights.pop(loop, None)  # so that it comes last again
                    batches.latest, batches.weights[loop] = loop, (turn.size or 1) if not turn.is_filler else 0
                    yield move_to_device(turn.data, strategy.device) if self._moves else turn.data
                filler_vote.end()
        finally:
            batches.weights.pop(loop, None)
            place.position = 0

    def state_dict(self) -> dict[str, Any]:
        """The place in the data, and each rank's random state. Every rank must call this."""
        strategy, place = self._batches.strategy, self._place
        own = {
            "random": rng.capture(strategy.device),
            "feeds": [feed.state_dict() for feed in self._stream.sources],
        }
        return {
            "epoch": place.epochs_begun - bool(place.position),
            "position": place.position or place.resume_at,
            "draws_alike": self._batches.draws_alike,
            "ranks": strategy.group.gather(own, "fabric.save"),
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        strategy, ranks = self._batches.strategy, saved["ranks"]
        is_same_world = len(ranks) == strategy.group.size
        if not (is_same_world or self._stream.is_split):
            not_exact("the loader is not dealt out, and the number of processes has changed")
        own = ranks[strategy.group.rank if is_same_world else 0]
        self._place.epochs_begun, self._place.position, self._place.resume_at = saved["epoch"], 0, saved["position"]
        for feed, state in zip(self._stream.sources, own["feeds"], strict=True):
            feed.resume_epoch(state) if saved["position"] else feed.resume_before_epoch(state)
        rng.restore(own["random"], strategy.device)
        self._batches.draws_alike = saved["draws_alike"] or not is_same_world
