"""One gradient matrix for a weight that the embedding and the head share, where autograd would fill two."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def one_gradient(embedding: nn.Module, head_weight: Tensor) -> Iterator[Tensor]:
    """Run the model inside this, and give the head the weight that it yields."""
    tied = isinstance(embedding, nn.Embedding) and embedding.weight is head_weight
    # New memory costs a GPU little, and a sparse sum would make the host wait for it.
    if not (tied and head_weight.is_cpu and head_weight.requires_grad) or embedding.scale_grad_by_freq:
        yield head_weight
        return
    for_embedding, for_head = _Fork.apply(head_weight)  # type: ignore[no-untyped-call]
    attributes, sparse = vars(embedding), embedding.sparse
    attributes.update(weight=for_embedding, sparse=True)  # found before the parameter of that name
    try:
        yield for_head
    finally:
        del attributes["weight"]
        attributes["sparse"] = sparse


class _Fork(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weight: Tensor) -> tuple[Tensor, Tensor]:
        context.set_materialize_grads(False)
        return weight.view_as(weight), weight.view_as(weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, from_embedding: Tensor | None, from_head: Tensor | None) -> Tensor | None:
        if from_embedding is None or from_head is None:
            return from_head if from_embedding is None else from_embedding.to_dense()
        # The head holds on to its gradient for as long as another backward pass may come.
        if torch._C._autograd._get_current_graph_task_keep_graph():
            return from_head + from_embedding
        return from_head.add_(from_embedding)
