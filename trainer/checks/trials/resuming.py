"""What a resume loses: the update after a save is made twice, once without a break and once from the checkpoint."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from fulmen.checks.findings import Finding
from fulmen.checks.trials.parameters import TORCH_ATTRIBUTES, loss_in, weight_samples
from fulmen.checks.trials.report import listed
from fulmen.checks.trials.values import digest, on_host, size_of
from fulmen.data.iterable import RankBatch
from fulmen.loops.parts import Session
from fulmen.strategies.common import rng
from fulmen.strategies.common.tree import leaves
from fulmen.strategies.common.user_code import is_user_code

_REMEDY = (
    "In a module, make it a buffer with register_buffer, derive it from self.global_step, or save it in "
    "on_save_checkpoint. Give a callback or a DataModule state_dict and load_state_dict."
)


@dataclass
class NextUpdate:
    """What one rank has seen of the first update after the save."""

    batches: list[tuple[Any, rng.RandomState]] = field(default_factory=list)
    has_other_batches: bool = False
    losses: list[float] = field(default_factory=list)
    #: The attributes' digests and samples of the weights, before and after it.
    attributes: list[dict[str, str]] = field(default_factory=list)
    weights: list[dict[str, Tensor]] = field(default_factory=list)
    is_exact: bool = True

    @property
    def is_complete(self) -> bool:
        return len(self.weights) == 1

    def begin_batch(self, session: Session, batch: RankBatch, like: "NextUpdate | None" = None) -> RankBatch:
        """With `like`, the batch gets that update's data, so that other data hides no other loss."""
        if self.is_complete:
            return batch
        if not self.batches:
            self.attributes.append(attribute_digests(session))
            self.is_exact = session.strategy.device.type == "cpu"  # A GPU's sums may come in any order.
        if like is not None and len(self.batches) < len(like.batches):
            data, random_state = like.batches[len(self.batches)]
            if digest(data) != digest(batch.data):
                self.has_other_batches = True
                batch.data = data
                rng.restore(random_state, session.strategy.device)
        self.batches.append((on_host(batch.data), rng.capture(session.strategy.device)))
        return batch

    def note_outputs(self, outputs: Any) -> None:
        if not self.is_complete and (loss := loss_in(outputs)) is not None:
            self.losses.append(float(loss.detach().sum()))

    def end(self, session: Session) -> None:
        """Every rank must call this."""
        if not self.is_complete:
            self.attributes.append(attribute_digests(session))
            self.weights.append(weight_samples(session))


def attribute_digests(session: Session) -> dict[str, str]:
    """The attributes and buffers of the layers, the user's callbacks and the DataModule, by a name for the reader."""
    trainer, root = session.trainer, type(session.module).__name__
    layers = dict(session.module.named_modules())
    known = {id(value) for value in (*layers.values(), *session.module.parameters(), *trainer.optimizers)}
    others = [owner for owner in (*trainer.callbacks, trainer.datamodule) if is_user_code(type(owner))]
    owners = [(f"{root}.{path}".rstrip("."), layer) for path, layer in layers.items()]
    digests = {}
    for prefix, owner in (*owners, *((type(owner).__name__, owner) for owner in others)):
        if any(parent.__module__.startswith("torchmetrics") for parent in type(owner).__mro__):
            continue  # The Trainer saves the state of those that are logged.
        buffers = dict(owner.named_buffers(recurse=False)) if isinstance(owner, nn.Module) else {}
        attributes = {**vars(owner), **buffers}
        attributes.pop("num_features", None)  # A lazy BatchNorm notes it only if it has not been loaded.
        for name, value in attributes.items():
            is_known = any(id(part) in known for kind in (nn.Module, Tensor, Optimizer) for part in leaves(value, kind))
            if name not in TORCH_ATTRIBUTES and not is_known and not _is_clock_time(value):
                digests[f"{prefix}.{name}"] = digest(value, depth=3)
    return digests


def _is_clock_time(value: Any) -> bool:
    clocks = (time.time, time.monotonic, time.perf_counter)
    return isinstance(value, float) and any(0 <= clock() - value < min(600, clock() / 2) for clock in clocks)


@dataclass
class Losses:
    """What differs on one rank. The `suspects` count only if the result differs too: attributes that the update sets
    anew, as a cache is, or else those that are set once when a run starts.
    """

    lost: list[str]
    suspects: list[str]
    result: str | None
    has_other_batches: bool


def compare_updates(first_attributes: dict[str, str], unbroken: NextUpdate, resumed: NextUpdate) -> Losses:
    (before, after), (resumed_before, resumed_after) = unbroken.attributes, resumed.attributes
    differing = [name for name, value in before.items() if value != resumed_before.get(name)]
    changing = [name for name in differing if before[name] != first_attributes.get(name)]
    lost = [name for name in changing if after.get(name) != resumed_after.get(name)]
    tolerance = 1e-7 if unbroken.is_exact else 1e-3
    result = None
    for name, weights in unbroken.weights[0].items():
        other = resumed.weights[0].get(name)
        # On a GPU, Adam turns the rounding of a gradient that should be 0 into a whole step. So only the loss counts.
        if unbroken.is_exact and (other is None or size_of(weights - other) > tolerance * size_of(weights)):
            result = f"{name} differs"
            break
    for loss, other_loss in zip(unbroken.losses, resumed.losses, strict=False):
        if math.isfinite(loss) and not math.isclose(loss, other_loss, rel_tol=tolerance):
            result = f"the loss is {other_loss:.7g} and not {loss:.7g}"
            break
    return Losses(lost, changing or differing, result, resumed.has_other_batches)


def judge_resume(by_rank: list[Losses]) -> Iterator[Finding]:
    lost = dict.fromkeys(name for losses in by_rank for name in losses.lost)
    suspects = dict.fromkeys(name for losses in by_rank for name in losses.suspects)
    result = next((losses.result for losses in by_rank if losses.result), None)
    if result is not None and (lost or suspects):
        message = f"A resume loses {listed(lost or suspects)}, and changes the result: in the next update {result}."
        yield Finding("error", message, _REMEDY)
    elif result is not None:
        yield Finding(
            "error",
            f"A resume changes the result: in the next update {result}. No attribute of the module explains it.",
            "Look for state in a global variable, for an optimizer or a scheduler that does not save all, and under "
            "manual optimization for a missing zero_grad().",
        )
    elif lost:
        message = f"A resume loses {listed(lost)}. The next update was still the same."
        yield Finding("warning", message, f"If later ones depend on it: {_REMEDY[0].lower()}{_REMEDY[1:]}")
    if any(losses.has_other_batches for losses in by_rank):
        yield Finding(
            "warning",
            "A resumed run gets other batches than an unbroken one.",
            "Draw from torch's global generator, or give the data set or the sampler state_dict and load_state_dict.",
        )
