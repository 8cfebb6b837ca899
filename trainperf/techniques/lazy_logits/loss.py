"""A classification loss from the inputs of the output layer, for the rows that have labels."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional

# The logits in one chunk, and the fewest rows for which a matrix product runs at full speed.
_CHUNK_ON_CPU, _CHUNK_ON_GPU = (2**22, 256), (2**26, 1024)


class RowOperator(NamedTuple):
    """An operator that treats each row of logits alike: a cast, a scale, an added bias, a tanh."""

    function: Callable[..., torch.Tensor]
    args: tuple[Any, ...]  # after the logits
    kwargs: dict[str, Any]


class Projection(NamedTuple):
    """How to get logits. The tensors have the dtype of the product, so autocast has no say."""

    hidden: torch.Tensor  # one row for each position
    weight: torch.Tensor
    bias: torch.Tensor | None
    operators: tuple[RowOperator, ...] = ()

    def product(self) -> torch.Tensor:
        with torch.autocast(self.hidden.device.type, enabled=False):
            return functional.linear(self.hidden, self.weight, self.bias)

    def finish(self, logits: torch.Tensor) -> torch.Tensor:
        with torch.autocast(logits.device.type, enabled=False):
            for function, args, kwargs in self.operators:
                logits = function(logits, *args, **kwargs)
        return logits

    def of_rows(self, rows: torch.Tensor | slice) -> "Projection":
        return self._replace(hidden=self.hidden[rows] if isinstance(rows, slice) else self.hidden.index_select(0, rows))

    def trainable_operands(self) -> list[torch.Tensor]:
        operands = (arg for operator in self.operators for arg in operator.args)
        return list(dict.fromkeys(arg for arg in operands if torch.is_tensor(arg) and arg.requires_grad))


# From logits and labels, one loss for each row.
RowLoss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def chunks_for(projection: Projection, rows: int, is_summed: bool) -> list[slice]:
    """One chunk where more would save no memory, or would mean computing the logits again in the backward pass."""
    (classes, width), hidden = projection.weight.shape, projection.hidden
    logits, least = _CHUNK_ON_CPU if hidden.is_cpu else _CHUNK_ON_GPU
    size = max(least, logits // classes)
    # Gradients in fp16 need the loss scale, which comes only with the backward pass.
    must_wait = torch.is_grad_enabled() and (not is_summed or hidden.dtype == torch.float16)
    if must_wait or rows <= max(2 * size, width):
        return [slice(None)]
    return [slice(start, start + size) for start in range(0, rows, size)]


def row_losses(
    projection: Projection, labels: torch.Tensor, loss: RowLoss, chunks: Sequence[slice], is_summed: bool
) -> torch.Tensor:
    """Only the sum of the results may be used if `is_summed`."""
    if len(chunks) > 1 and is_summed and torch.is_grad_enabled():
        inputs = (*projection[:3], *projection.trainable_operands())
        return _ChunkedLoss.apply(projection, labels, loss, chunks, *inputs)
    return torch.cat([loss(projection.finish(projection.of_rows(rows).product()), labels[rows]) for rows in chunks])


class _ChunkedLoss(torch.autograd.Function):
    """Computes the gradients of the losses' sum with each chunk, so that its logits are neither kept nor made again."""

    @staticmethod
    def forward(
        ctx: Any, projection: Projection, labels: torch.Tensor, loss: RowLoss, chunks: Sequence[slice], *inputs: Any
    ) -> torch.Tensor:
        (hidden, weight, _, *operands), wanted = inputs, ctx.needs_input_grad[4:]
        wide = torch.promote_types(weight.dtype, torch.float32)
        sums: list[Any] = [torch.zeros_like(each, dtype=wide) if wanted[i] else None for i, each in enumerate(inputs)]
        losses = []
        for rows in chunks:
            logits = projection.of_rows(rows).product().requires_grad_()
            # Hooks on saved tensors, as of checkpointing or offloading, are meant for those that outlive this call.
            with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda kept: kept):
                losses.append(loss(projection.finish(logits), labels[rows]))
                gradient, *others = torch.autograd.grad(losses[-1].sum(), [logits, *operands])
            with torch.autocast(hidden.device.type, enabled=False):
                if wanted[0]:
                    sums[0][rows] = gradient @ weight
                if wanted[1]:
                    sums[1] += gradient.T @ hidden[rows]
                if wanted[2]:
                    sums[2] += gradient.sum(0, dtype=wide)
            for total, other in zip(sums[3:], others, strict=True):
                total += other
        ctx.save_for_backward(labels, *inputs, *sums)
        ctx.operators, ctx.loss = projection.operators, loss
        return torch.cat(losses)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        labels, *saved = ctx.saved_tensors
        inputs, sums = saved[: len(saved) // 2], saved[len(saved) // 2 :]
        if not torch.is_grad_enabled():
            return None, None, None, None, *(None if total is None else total * gradient[0] for total in sums)
        # Under `create_graph`, the gradients need a graph of their own.
        projection = Projection(inputs[0], inputs[1], inputs[2], ctx.operators)
        inputs[3:] = projection.trainable_operands()
        wanted = [each for each, total in zip(inputs, sums, strict=True) if total is not None]
        losses = ctx.loss(projection.finish(projection.product()), labels)
        found = iter(torch.autograd.grad(losses, wanted, gradient.to(losses.dtype), create_graph=True))
        return None, None, None, None, *(None if total is None else next(found) for total in sums)
