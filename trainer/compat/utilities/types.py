"""Types for annotating hooks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypedDict, TypeVar, runtime_checkable

import torch
from lightning_utilities import StrEnum
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from fulmen.optim.proxy import OptimizerProxy
from fulmen.optim.schedulers import SchedulerConfig

FLOAT16_EPSILON = torch.finfo(torch.float16).eps
FLOAT32_EPSILON = torch.finfo(torch.float32).eps
FLOAT64_EPSILON = torch.finfo(torch.float64).eps

Number = int | float
PathLike = str | Path
Device = torch.device | str | int
MapLocation = Device | Callable[..., Any] | dict[Device, Device] | None
Parameters = Iterator[torch.nn.Parameter]
#: The module stands for a torchmetrics object.
MetricValue = torch.nn.Module | Tensor | Number
EvaluateOutput = list[Mapping[str, float]]
PredictOutput = list[Any]
TBroadcast = TypeVar("TBroadcast")
TReduce = TypeVar("TReduce")

STEP_OUTPUT = Tensor | Mapping[str, Any] | None
TRAIN_DATALOADERS = EVAL_DATALOADERS = Any
MODULE_OPTIMIZERS = Optimizer | OptimizerProxy | list[Optimizer] | list[OptimizerProxy]

LRSchedulerTypeTuple = (LRScheduler, ReduceLROnPlateau)
LRSchedulerTypeUnion = LRScheduler | ReduceLROnPlateau
LRSchedulerPLType = LRSchedulerTypeUnion
LRSchedulerType = type[LRScheduler] | type[ReduceLROnPlateau]


class _HasScheduler(TypedDict):
    scheduler: LRSchedulerTypeUnion


class LRSchedulerConfigType(_HasScheduler, total=False):
    name: str | None
    interval: str
    frequency: int
    reduce_on_plateau: bool
    monitor: str | None
    strict: bool


class OptimizerConfig(TypedDict):
    optimizer: Optimizer


class _WithScheduler(OptimizerConfig):
    lr_scheduler: LRSchedulerTypeUnion | LRSchedulerConfigType


class OptimizerLRSchedulerConfig(_WithScheduler, total=False):
    monitor: str


_OneOptimizer = Optimizer | OptimizerConfig | OptimizerLRSchedulerConfig
_TwoLists = tuple[Sequence[Optimizer], Sequence[LRSchedulerTypeUnion | LRSchedulerConfigType | SchedulerConfig]]
#: What `configure_optimizers` returns.
OptimizerLRScheduler = _OneOptimizer | Sequence[_OneOptimizer] | _TwoLists | None

_Key = TypeVar("_Key")


@runtime_checkable
class Stateful(Protocol[_Key]):
    def state_dict(self) -> dict[_Key, Any]: ...

    def load_state_dict(self, state_dict: dict[_Key, Any]) -> None: ...


@runtime_checkable
class Steppable(Protocol):
    def step(self, closure: Callable[[], float] | None = None) -> float | None: ...


@runtime_checkable
class Optimizable(Steppable, Stateful[str], Protocol):
    param_groups: list[dict[str, Any]]


class GradClipAlgorithmType(StrEnum):
    NORM = "norm"
    VALUE = "value"

    @classmethod
    def supported_types(cls) -> list[str]:
        return [member.value for member in cls]

    @classmethod
    def supported_type(cls, val: str) -> bool:
        return val in cls.supported_types()
