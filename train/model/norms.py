"""RMS norms in a third of the passes over memory, for a CPU, where no compiler fuses the blocks."""

import inspect
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn


def fuse_norms(model: nn.Module) -> None:
    """Replaces the `forward` of each module that is seen to compute an RMS norm, and leaves all others alone."""
    for module in model.modules():
        if (form := _form_of(module)) is not None:
            module.forward = partial(_forward, module, *form)


def _forward(module: Any, epsilon: float, offset: float, states: Tensor) -> Tensor:
    if states.dtype != module.weight.dtype:  # under autocast, where families differ in what they round
        return cast(Tensor, type(module).forward(module, states))
    weight = module.weight + offset if offset else module.weight
    return cast(Tensor, _RMSNorm.apply(states, weight, epsilon))  # type: ignore[no-untyped-call]


@torch.no_grad()
def _form_of(module: nn.Module) -> tuple[float, float] | None:
    """The epsilon, and what is added to the weight: 1 in Gemma's norms and 0 in most."""
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    parameters = dict(module.named_parameters())
    if (
        not type(module).__name__.endswith("RMSNorm")
        or not isinstance(epsilon, float)
        or list(parameters) != ["weight"]
        or parameters["weight"].dim() != 1
        or len(inspect.signature(module.forward).parameters) != 1
    ):
        return None
    weight, *rows = torch.randn(3, len(parameters["weight"]), generator=torch.Generator().manual_seed(0))
    states = torch.stack([rows[0] + 1, rows[1] * epsilon**0.5])[None]  # a mean, and a row small enough to show epsilon
    try:
        expected = torch.func.functional_call(module, {"weight": weight}, states)
    except (RuntimeError, ValueError, IndexError):  # it wants another layout, such as an image's
        return None
    for offset in (0.0, 1.0):
        found = nn.functional.rms_norm(states, weight.shape, weight + offset, epsilon)
        if isinstance(expected, Tensor) and expected.shape == found.shape and expected.allclose(found, atol=1e-6):
            return epsilon, offset
    return None


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        lengths: Tensor = torch.linalg.vector_norm(states, dim=-1, keepdim=True)
        scales = lengths.square_().div_(len(weight)).add_(epsilon).rsqrt_()
        context.save_for_backward(states, weight, scales)
        return (states * scales).mul_(weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        """torch fuses only a layer norm's backward. With a mean of 0, that differs by the gradient through the mean."""
        states, weight, scales = context.saved_tensors
        grad, scales, wanted = grad.contiguous(), scales.contiguous(), [True, context.needs_input_grad[1], False]
        states_grad, weight_grad, _ = torch.ops.aten.native_layer_norm_backward(
            grad, states, weight.shape, torch.zeros_like(scales), scales, weight, None, wanted
        )
        return states_grad.add_((grad @ weight)[..., None].mul_(scales).div_(len(weight))), weight_grad, None
