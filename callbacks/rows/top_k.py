"""A teacher's largest logits: what is stored of them, and the loss that a student learns from them."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fulmen.strategies.common.errors import ConfigurationError

#: The float32 copy of the logits is made in pieces of this many values.
_LOGITS_AT_ONCE = 2**24


def top_k_columns(logits: Tensor, k: int, dtype: torch.dtype) -> dict[str, Tensor]:
    """The columns of a top-k capture. `tail` is the log of the probability outside the top k.

    The rounded values cannot give that probability where it is small, and a high temperature makes it large.
    """
    vocabulary = logits.shape[-1]
    if k > vocabulary:
        raise ConfigurationError(f"top_k={k}, but the logits have only {vocabulary} classes. Give at most that.")
    pieces = []
    for piece in logits.detach().reshape(-1, vocabulary).split(max(1, _LOGITS_AT_ONCE // vocabulary)):
        wide = piece.to(_wide_type(piece), copy=True)
        values, indices = wide.topk(k)
        outside = wide.scatter_(1, indices, -math.inf).logsumexp(1)
        total = torch.logaddexp(values.logsumexp(1), outside)
        pieces.append((values.to(dtype), indices, total.float(), (outside - total).half()))
    values, indices, total, tail = (torch.cat(column) for column in zip(*pieces, strict=True))
    indices = indices.to(torch.int16).view(torch.uint16) if vocabulary <= 2**16 else indices.int()
    columns = {"values": values, "indices": indices, "logsumexp": total, "tail": tail}
    return {name: column.view(*logits.shape[:-1], *column.shape[1:]) for name, column in columns.items()}


def require_range(values: Tensor, logsumexp: Tensor) -> None:
    """Raise if the largest logit of a token was finite, and its stored value is not."""
    overflows = values[..., 0].float().isinf() & logsumexp.isfinite()
    if overflows.any():
        largest = float(logsumexp[overflows][0])
        raise ValueError(f"a logit near {largest:.6g} is out of the range of {values.dtype}. Give dtype=torch.float32")


def top_k_distillation_loss(logits: Tensor, records: Mapping[str, Tensor], temperature: float = 1.0) -> Tensor:
    """temperature² times the KL divergence from the teacher to the student, as a mean over the real tokens.

    `records` is what `collate_records` gives. Each of the teacher's top k classes counts singly, and all others
    count as one class. For the temperature, both models' logits in that class are taken to be equal to each other.
    """
    if not isinstance(temperature, int | float) or not 0 < temperature < math.inf:
        raise ConfigurationError(f"temperature={temperature!r} is not valid. Give a positive number.")
    logits, records = _aligned(logits, records)
    wide = _wide_type(logits)
    indices, mask = records["indices"].long(), records.get("mask")
    others = logits.shape[-1] - indices.shape[-1]
    if others < 0 or (indices.is_cpu and indices.numel() and indices.max() >= logits.shape[-1]):
        raise ConfigurationError(f"The student has {logits.shape[-1]} classes, which is fewer than the teacher has.")
    teacher = records["values"].to(wide).reshape(-1, indices.shape[-1]).T
    if others:
        teacher = torch.cat([teacher, _teacher_outside(records, wide).reshape(1, -1)])
    return _Divergence.apply(logits, indices, teacher.contiguous(), mask, temperature)


def _wide_type(logits: Tensor) -> torch.dtype:
    return torch.float64 if logits.dtype == torch.float64 else torch.float32


def _aligned(logits: Tensor, records: Mapping[str, Tensor]) -> tuple[Tensor, Mapping[str, Tensor]]:
    """The student's logits and the records, without the padding that only one of them has."""
    if not isinstance(records, Mapping) or not {"values", "indices", "logsumexp"} <= records.keys():
        found = list(records) if isinstance(records, Mapping) else type(records).__name__
        raise ConfigurationError(f"The records need values, indices and logsumexp, from SaveLogits(top_k=k): {found}.")
    shape, mask = records["values"].shape[:-1], records.get("mask")
    if mask is not None and logits.ndim == 3 and len(logits) == len(mask) and logits.shape[1] != shape[1]:
        width = min(logits.shape[1], shape[1])
        if width == shape[1] or not mask[:, width:].any():
            names = records.keys() & {"values", "indices", "logsumexp", "tail", "mask"}
            return logits[:, :width], {name: records[name][:, :width] for name in names}
    if logits.shape[:-1] != shape:
        raise ConfigurationError(
            f"The student's logits have the shape {tuple(logits.shape)}, and the records are for {tuple(shape)}. Give "
            "them with the batch axis first, and with the same positions as the teacher's logits had."
        )
    return logits, records


def _teacher_outside(records: Mapping[str, Tensor], wide: torch.dtype) -> Tensor:
    """The log-sum-exp of the teacher's logits outside the top k."""
    total = records["logsumexp"].to(wide)
    if "tail" in records:
        return total + records["tail"]
    return total + torch.log(-torch.expm1((records["values"].to(wide).logsumexp(-1) - total).clamp(max=0)))


class _Divergence(torch.autograd.Function):
    """The loss with its gradient written out, for autograd would keep several copies of the logits.

    `teacher` has a row for each of the top k classes and one for all others, if there are any, and a column for each
    token. With so few classes, a softmax along the first axis is several times as fast on a CPU.
    """

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, indices: Tensor, teacher: Tensor, mask: Tensor | None, temperature: float
    ) -> Tensor:
        k = indices.shape[-1]
        student = torch.empty_like(teacher)
        student[:k] = logits.gather(-1, indices).reshape(-1, k).T
        teacher, others, total = teacher / temperature, None, None
        if len(teacher) > k:  # The others are summed by themselves: the whole less the top would cancel.
            others = logits.to(teacher.dtype, copy=True).scatter_(-1, indices, -math.inf)
            largest = others.amax(-1, keepdim=True).clamp_(min=-1e30)
            total = others.sub_(largest).exp_().sum(-1, keepdim=True).clamp_(min=1)  # Below 1 only if all are -inf.
            student[k] = total.log().add_(largest).reshape(-1)
        student /= temperature
        for part in (teacher, student):
            # At the temperature t, n equal logits with the log-sum-exp s have s / t + (1 - 1 / t) log n.
            part[k:] += (1 - 1 / temperature) * math.log(max(1, logits.shape[-1] - k))
        log_p, log_q = teacher.log_softmax(0), student.log_softmax(0)
        p = log_p.exp()
        losses, gradient = (log_p - log_q).mul_(p).masked_fill_(p == 0, 0).sum(0), log_q.exp_().sub_(p)
        count: Any = max(1, len(losses))
        if mask is not None:
            is_padding, count = mask.reshape(-1) == 0, mask.sum().clamp_(min=1).to(losses.dtype)
            losses.masked_fill_(is_padding, 0)
            gradient.masked_fill_(is_padding, 0)
        ctx.save_for_backward(gradient.mul_(temperature / count), indices, others, total)
        return losses.sum() * (temperature**2 / count)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradient, indices, others, total = ctx.saved_tensors
        gradient, k = gradient * scale, indices.shape[-1]
        top = gradient[:k].T.reshape(indices.shape)
        whole = top.new_zeros(top.shape) if others is None else others * (gradient[k].view(total.shape) / total)
        return whole.scatter_(-1, indices, top), None, None, None, None
