"""Finds out, from a model's config and by running it on a few tokens, what it does and which path can serve it."""

import math
from functools import partial
from typing import Literal, cast

import attrs
import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lossdsl.errors import ModelError
from lossdsl.train.model import trimming, varlen
from lossdsl.train.model.attention import FOREST_ATTENTION, ForestMask, forest_attention
from lossdsl.train.model.body import FILLER, Body, Feed
from lossdsl.train.model.forest import build_forest

_CPU = torch.device("cpu")
_FOREST_LAYERS = {"full_attention", "sliding_attention"}
_FP32_TOLERANCE = 1e-3
_BF16_TOLERANCE = 3e-2


@attrs.frozen
class ComputePath:
    """How a policy computes: `fast` shares prefixes, `plain` runs each path alone through the ordinary forward."""

    name: Literal["fast", "plain"]
    reason: str

    def __str__(self) -> str:
        return f"{self.name} ({self.reason})"


@attrs.frozen
class LogitTransform:
    """`softcap * tanh(scale * logits / softcap)`, or `scale * logits` with no cap."""

    scale: float
    softcap: float | None


def vocabulary_size(model: PreTrainedModel) -> int:
    return len(cast(nn.Embedding, model.get_input_embeddings()).weight)


@torch.no_grad()
def find_logit_transform(model: PreTrainedModel) -> LogitTransform | None:
    """Swaps the head's output for known values and reads what becomes of them. None if that is anything else."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear:
        return None
    tiny, huge = 2.0**-20, 2.0**40
    fed = torch.linspace(-200, 200, head.out_features).repeat(1, len(FILLER.ids), 1)
    fed[0, 0, :2] = torch.tensor([tiny, huge])
    with head.register_forward_hook(lambda *_: fed.clone()):
        logits = Body(model, _CPU, with_head=True).on_paths(FILLER).values
    if logits.shape != fed.shape[1:]:
        return None
    scale, limit = float(logits[0, 0]) / tiny, float(logits[0, 1])
    capped = 0 < limit < scale * huge / 2
    # Undo the rounding of the division and multiplication around tanh.
    scale = 1.0 if math.isclose(scale, 1, rel_tol=3e-7) else scale
    expected = limit * torch.tanh(scale * fed[0] / limit) if capped else scale * fed[0]
    fits = scale > 0 and torch.allclose(logits, expected, rtol=1e-5, atol=1e-6)
    return LogitTransform(scale, limit if capped else None) if fits else None


@torch.no_grad()
def find_position_limit(model: PreTrainedModel) -> int | None:
    """The length of the model's position table, if it has one."""
    limit: int | None = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if limit is None or limit < 1:
        return None
    if any(isinstance(module, nn.Embedding) and "pos" in name for name, module in model.get_decoder().named_modules()):
        return limit
    try:
        model(input_ids=torch.zeros(1, 1, dtype=torch.long), position_ids=torch.tensor([[limit]]), use_cache=False)
    except (IndexError, RuntimeError):
        return limit
    return None


@torch.no_grad()
def has_balancing_loss(model: PreTrainedModel) -> bool:
    output = model(input_ids=torch.from_numpy(FILLER.ids)[None], use_cache=False, output_router_logits=True)
    return isinstance(output.get("aux_loss"), Tensor)


@torch.no_grad()
def is_causal(model: PreTrainedModel) -> bool:
    """transformers also offers encoders as causal models, and they would learn to read the answer."""
    ids = torch.arange(3, 9)[None] % vocabulary_size(model)
    first, second = (model(input_ids=text, use_cache=False).logits[0, :3] for text in (ids, ids[:, [0, 1, 2, 0, 0, 0]]))
    return _relative_error(first.softmax(-1), second.softmax(-1)) < _FP32_TOLERANCE


@torch.no_grad()
def choose_path(model: PreTrainedModel, transform: LogitTransform | None) -> ComputePath:
    """Leaves the model's attention set for the path that it returns."""
    if transform is None:
        return ComputePath("plain", "its logits are not a linear head with a scale and a soft-cap")
    if reason := _ruled_out_by_config(model):
        return ComputePath("plain", reason)
    ordinary = model.config._attn_implementation
    feed, body = _branching_feed(vocabulary_size(model), stretch=3), Body(model, _CPU)
    plain = body.on_paths(feed)
    try:
        model.set_attn_implementation(FOREST_ATTENTION)
        fast = body.on_forest(feed)
        error = _relative_error(fast.values[fast.rows], plain.values[plain.rows])
        if error < _FP32_TOLERANCE:
            return ComputePath("fast", "shared prefixes match the ordinary forward")
        reason = f"shared prefixes differ from the ordinary forward by {error:.1e}"
    except ModelError as refusal:
        reason = str(refusal)
    except Exception as failure:  # the model treats its mask as a tensor, in any number of ways
        reason = f"it cannot run on shared prefixes: {failure!r:.200}"
    model.set_attn_implementation(ordinary)
    return ComputePath("plain", reason)


def _ruled_out_by_config(model: PreTrainedModel) -> str | None:
    """What a few tokens cannot show, because it only acts over long distances or fades with them."""
    config = model.config.get_text_config()
    if others := set(getattr(config, "layer_types", None) or ()) - _FOREST_LAYERS:
        return f"it has {', '.join(sorted(others))} layers"
    if any(isinstance(module, nn.Conv1d) for module in model.get_decoder().modules()):
        return "it has recurrent or convolutional layers"
    if getattr(config, "attention_chunk_size", None) or getattr(config, "attn_temperature_tuning", False):
        return "its attention is chunked or scaled by row number"
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if any(kind in str(parameters.get("rope_type")) for kind in ("dynamic", "longrope")):
            return "its rotary embedding depends on the sequence's length"
    if not model._can_set_attn_implementation():
        return "it does not use transformers' attention interface"
    return None


@torch.no_grad()
def can_trim(model: PreTrainedModel, block: nn.Module) -> bool:
    """Whether the block's MLP works row by row, and nothing after it looks across rows. NaN would spread if it did."""
    if not isinstance(mlp := getattr(block, "mlp", None), nn.Module):
        return False
    feed = _branching_feed(vocabulary_size(model), stretch=3)
    feed = attrs.evolve(feed, needed=feed.needed[2::3])
    whole, forward = Body(model, _CPU).on_forest(feed), block.forward
    block.forward = partial(trimming.on_read_rows, forward, mlp, math.nan)
    try:
        trimmed = Body(model, _CPU, trimmed=True).on_forest(feed)
    except Exception:  # its MLP takes or gives more than the states, in any number of ways
        return False
    finally:
        block.forward = forward
    rows = whole.rows[feed.needed]
    return _relative_error(trimmed.values[rows], whole.values[rows]) < _FP32_TOLERANCE


def fits_flash(model: PreTrainedModel) -> bool:
    """Whether torch's FlashAttention has what the model's layers need."""
    softcap = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    return not softcap and _attention_shape(model)[2] <= varlen.MAX_HEAD_WIDTH


def check_device_attention(model: PreTrainedModel, device: torch.device, dtype: torch.dtype, flash: bool) -> str | None:
    """Compares the device's kernel with the CPU's, gradients too, at the model's head shape. Returns what is wrong."""
    heads, key_heads, width = _attention_shape(model)
    feed = _branching_feed(vocabulary=1000, stretch=45)
    forest = build_forest(feed.ids, feed.parents, feed.needed)
    generator = torch.Generator().manual_seed(0)
    shapes = [(1, count, len(forest), width) for count in (heads, key_heads, key_heads, heads)]
    *inputs, grad = (torch.randn(shape, generator=generator).to(dtype) for shape in shapes)

    def attend(device: torch.device, dtype: torch.dtype, flash: bool, window: int | None) -> list[Tensor]:
        query, key, value = (tensor.detach().to(device, dtype).requires_grad_() for tensor in inputs)
        mask = ForestMask.build(forest, feed.positions[forest.sources], device, flash, window)
        output, _ = forest_attention(None, query, key, value, mask)
        grads = torch.autograd.grad(output, (query, key, value), grad.transpose(1, 2).to(output))
        return [tensor.detach().float().cpu().view(1, -1) for tensor in (output, *map(Tensor.contiguous, grads))]

    for window in (None, 5):
        try:
            with torch.inference_mode(False), torch.enable_grad():
                results = attend(device, dtype, flash, window), attend(_CPU, torch.float32, False, window)
        except RuntimeError as failure:
            return f"the attention kernel does not run on {device}: {failure!s:.200}"
        if not all(
            _relative_error(found, expected) < _BF16_TOLERANCE for found, expected in zip(*results, strict=True)
        ):
            return f"the attention kernel on {device} differs from the CPU's"
    return None


def _attention_shape(model: PreTrainedModel) -> tuple[int, int, int]:
    """Query heads, key heads, and the widest head."""
    config = model.config.get_text_config()
    heads = config.num_attention_heads
    widths = [getattr(module, "head_dim", None) for module in model.get_decoder().modules()]
    widths += [getattr(config, "qk_head_dim", None)]
    width = max((width for width in widths if isinstance(width, int)), default=config.hidden_size // heads)
    return heads, getattr(config, "num_key_value_heads", None) or heads, width


def _branching_feed(vocabulary: int, stretch: int) -> Feed:
    """A trunk of three stretches, a branch off the first, and a second root."""
    parents = np.arange(5 * stretch) - 1
    parents[[3 * stretch, 4 * stretch]] = stretch - 1, -1
    positions = np.concatenate([np.arange(3 * stretch), np.arange(stretch, 2 * stretch), np.arange(stretch)])
    ids = np.random.default_rng(0).integers(vocabulary, size=len(parents))
    return Feed(ids, parents, positions, needed=np.arange(len(parents)))


def _relative_error(found: Tensor, expected: Tensor) -> float:
    """Of the worst row."""
    return float(((found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-12)).max())
