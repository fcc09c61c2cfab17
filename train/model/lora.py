"""Low-rank adapters, through peft."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lossdsl.errors import ModelError
from lossdsl.spec.settings import LoraSettings

if TYPE_CHECKING:
    from peft import PeftModel


def add_adapters(model: PreTrainedModel, settings: LoraSettings) -> "PeftModel":
    """Changes `model` in place, and returns peft's handle on it."""
    try:
        import peft
    except ImportError as error:
        raise ModelError("model.lora needs peft: pip install 'lossdsl[lora]'") from error
    names = {name for name, _ in model.named_modules()}
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    tied = [name for name, module in model.named_modules() if module in ends and ends[0].weight is ends[1].weight]
    irregular = [name for name, module in model.named_modules() if _only_looks_linear(module)]
    for target in settings.targets or ():
        matches = {name for name in names if f".{name}".endswith(f".{target}")}
        if not matches:
            raise ModelError(f"model.lora.targets: the model has no module called {target!r}")
        if matches.intersection(tied):
            raise ModelError(f"model.lora.targets: {target!r} is a tied embedding, which an adapter would untie")
        if matches.intersection(irregular):
            raise ModelError(f"model.lora.targets: {target!r} does more than a linear layer, so it takes no adapter")
    config = peft.LoraConfig(
        r=settings.rank,
        lora_alpha=cast(int, settings.alpha),
        target_modules=list(settings.targets) if settings.targets else "all-linear",
        exclude_modules=irregular or None,
        task_type="CAUSAL_LM",
    )
    # Every rank keeps a different slice of what must be one and the same initialisation.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        try:
            return cast("PeftModel", peft.get_peft_model(model, config))
        except ValueError as error:
            raise ModelError(f"model.lora: {error}") from error


@torch.no_grad()
def _only_looks_linear(module: nn.Module) -> bool:
    """Some routers and grouped projections are subclasses of a linear layer, and peft would take them for one."""
    if not isinstance(module, nn.Linear) or type(module).forward is nn.Linear.forward:
        return False
    states = torch.linspace(-1, 1, 2 * module.in_features).view(2, -1)
    expected = nn.functional.linear(states, module.weight, module.bias)
    try:
        found = module(states)
    except (RuntimeError, TypeError, ValueError, IndexError):
        return True
    return not (isinstance(found, Tensor) and found.shape == expected.shape and found.allclose(expected, atol=1e-5))


@contextmanager
def adapters_off(model: PreTrainedModel) -> Iterator[None]:
    """Scales the adapters to zero. peft's own switch also clears `requires_grad`, which FSDP would remember."""
    from peft.tuners.lora import LoraLayer

    layers = [module for module in model.modules() if isinstance(module, LoraLayer)]
    for layer in layers:
        layer.set_scale("default", 0.0)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale("default", 1.0)
