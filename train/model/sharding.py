"""Prepares a model's blocks, shards them with FSDP2, and works on the shards."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.fx.experimental import _config as shape_config
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

_BLOCK_VARIANTS = 64  # kinds of layer, with and without gradients or adapters, in the policy and its scorers


def find_blocks(model: PreTrainedModel) -> list[nn.Module]:
    """The model's outermost repeated layers."""
    names = model._no_split_modules or ()

    def below(module: nn.Module) -> list[nn.Module]:
        if isinstance(module, GradientCheckpointingLayer) or type(module).__name__ in names:
            return [module]
        return [block for child in module.children() for block in below(child)]

    return list(dict.fromkeys(below(model)))


def wrap_blocks(blocks: Iterable[nn.Module], recompute: bool, compile_backend: str | None) -> None:
    """Replaces each block's `forward` in place, which keeps parameter names and leaves FSDP's hooks outside.

    transformers' own checkpointing only acts in training mode, which would bring dropout back.
    """
    for block in blocks:
        if compile_backend:
            block.forward = partial(_for_any_shape, torch.compile(block.forward, backend=compile_backend, dynamic=True))
        if recompute:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False)


def _for_any_shape(compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """By default, sizes that happen to be equal in the first batch are assumed equal in all, until a recompile."""
    any_shape = shape_config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
    with any_shape, torch._dynamo.config.patch(recompile_limit=_BLOCK_VARIANTS):
        return compiled(*args, **kwargs)


def shard(root: nn.Module, blocks: Iterable[nn.Module], mesh: DeviceMesh, dtype: torch.dtype, offload: bool) -> None:
    """Whatever is outside the blocks or shared between them, tied embeddings above all, is one unit with the root."""
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    storage = CPUOffloadPolicy() if offload else OffloadPolicy()
    uses = Counter(id(parameter) for _, parameter in root.named_parameters(remove_duplicate=False))
    units = [block for block in blocks if all(uses[id(parameter)] == 1 for parameter in block.parameters())]
    for module in (*units, root):
        unit = fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=storage)
        # Each token's coefficient already holds the global denominator, so ranks add up.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)


@torch.no_grad()
def clip_by_global_norm(
    parameters: Iterable[nn.Parameter], max_norm: float, device: torch.device, group: ProcessGroup | None
) -> Tensor:
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    shards = [gradient.to_local() if isinstance(gradient, DTensor) else gradient for gradient in gradients]
    shards = [shard for shard in shards if shard.numel()]
    squared = torch.zeros((), dtype=torch.float64, device=device)
    if shards:
        squared += torch.stack(_norms(shards)).double().square().sum().to(device)
    if group is not None:
        torch.distributed.all_reduce(squared, group=group)
    norm = squared.sqrt().float()
    within = norm.is_cpu and norm <= max_norm  # looking costs a CPU nothing, and saves it a pass
    if shards and max_norm < torch.inf and not within:
        torch._foreach_mul_(shards, (max_norm / norm).clamp(max=1.0).to(shards[0].device))
    return norm


def _norms(tensors: list[Tensor]) -> list[Tensor]:
    if tensors[0].is_cuda:
        return list(torch._foreach_norm(tensors))
    # The CPU kernel adds up in one fp32 run, which drifts on a large matrix. Row by row it does not.
    return [torch.linalg.vector_norm(tensor, dim=-1).double().norm() for tensor in tensors]
