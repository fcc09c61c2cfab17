"""The peers' fused heads, each as a function from hidden states to logprobs, and the loss that they all feed."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from importlib import metadata
from types import ModuleType

import attrs
import numpy as np
import torch
from torch import Tensor

from benchmarks.measuring import seconds_of
from benchmarks.workloads import CLIP, Scale, advantages, random_head, sampled_mask, sampler_logprobs
from lossdsl import Rollout


@attrs.frozen
class PeerHead:
    name: str
    function: Callable[[Tensor, Tensor, Tensor, int], Tensor]
    chunks: tuple[int, ...] = (0,)  # the values of its chunk size that are worth trying; 0 if it has none

    def __call__(self, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        return self.function(hidden, weight, targets, self.chunks[0])

    def __str__(self) -> str:
        return f"{self.name}, chunks of {self.chunks[0]}" if self.chunks[0] else self.name


def _trl(hidden: Tensor, weight: Tensor, targets: Tensor, chunk: int) -> Tensor:
    from trl.kernels import ChunkedLogProbFunction

    return ChunkedLogProbFunction.apply(hidden, weight, None, targets, 1.0, chunk, None, 1.0, ())[0]


def _verl(hidden: Tensor, weight: Tensor, targets: Tensor, chunk: int) -> Tensor:
    return _verl_module().FusedLinearForPPO(chunk)(hidden, weight, targets)[0]


@functools.cache
def _verl_module() -> ModuleType:
    """By its file, because importing the package needs Ray."""
    file = metadata.distribution("verl").locate_file("verl/utils/experimental/torch_functional.py")
    spec = importlib.util.spec_from_file_location("verl_head", str(file))
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _liger_grpo(hidden: Tensor, weight: Tensor, targets: Tensor, _: int) -> Tensor:
    """The head inside `LigerFusedLinearGRPOLoss`, which by itself would need padded rows."""
    from liger_kernel.chunked_loss.fused_linear_ppo import LigerFusedLinearPPOBase

    return LigerFusedLinearPPOBase.chunk_forward(hidden[None], weight, targets[None])[0]


def _liger_scaled(hidden: Tensor, weight: Tensor, targets: Tensor, _: int) -> Tensor:
    from liger_kernel.ops import LigerFusedLinearScaledCrossEntropyFunction

    return -LigerFusedLinearScaledCrossEntropyFunction.apply(hidden, weight, targets)


def _full_logits(hidden: Tensor, weight: Tensor, targets: Tensor, _: int) -> Tensor:
    return -torch.nn.functional.cross_entropy((hidden @ weight.T).float(), targets, reduction="none")


TRL = PeerHead("TRL", _trl, (32_768, 4096, 1024))
PEERS = (
    TRL,
    PeerHead("verl", _verl, (512, 128, 2048)),
    PeerHead("Liger GRPO", _liger_grpo),
    PeerHead("Liger scaled cross-entropy", _liger_scaled),
)
FULL_LOGITS = PeerHead("full logits in plain torch", _full_logits)


def tuned(peer: PeerHead, scale: Scale, width: int, vocabulary: int) -> tuple[float, PeerHead]:
    """The peer at its fastest chunk size for this head, and its time. Raises ImportError if it is not there."""
    operands = hidden, _ = random_head(scale, scale.head[0], width, vocabulary)
    targets = torch.randint(vocabulary, (len(hidden),), device=scale.device)

    def run(variant: PeerHead, rows: int) -> None:
        torch.autograd.grad(variant(operands[0][:rows], operands[1], targets[:rows]).sum(), operands)

    timed = []
    for chunk in peer.chunks:
        variant = attrs.evolve(peer, chunks=(chunk,))
        run(variant, len(hidden) if scale.device == "cuda" else 2)  # imports, and on a GPU compiles
        timed += [(seconds_of(functools.partial(run, variant, len(hidden))), variant) for _ in range(2)]
    return min(timed, key=lambda pair: pair[0])


@attrs.frozen
class Rows:
    """What a peer's head and loss are given of rollouts laid end to end: no prompt, and no padding."""

    predictors: Tensor
    targets: Tensor
    old_logprobs: Tensor
    advantage: Tensor
    mask: Tensor
    rollout: Tensor
    rollouts: int

    @classmethod
    def of(
        cls, rollouts: list[Rollout], device: str, advantage: list[float] | None = None, sampled_only: bool = False
    ) -> "Rows":
        lengths = [rollout.num_tokens for rollout in rollouts]
        ids, old, mask = (
            np.concatenate([read(rollout) for rollout in rollouts])
            for read in (Rollout.token_ids.fget, sampler_logprobs, sampled_mask)
        )
        responds = np.concatenate([np.arange(r.num_tokens) >= len(r.spans[0].token_ids) for r in rollouts])
        kept = np.flatnonzero(mask if sampled_only else responds)
        owner = np.repeat(np.arange(len(rollouts)), lengths)[kept]
        weights = np.float32(advantage or advantages(rollouts))[owner]
        columns = kept - 1, ids[kept], np.float32(old[kept]), weights, np.float32(mask[kept]), owner
        return cls(*(torch.from_numpy(column).to(device) for column in columns), len(rollouts))

    def loss_sum(self, logprobs: Tensor, core: str = "ppo") -> Tensor:
        log_ratio = (logprobs - self.old_logprobs) * self.mask
        if core == "gspo":
            sums, counts = (x.new_zeros(self.rollouts).index_add(0, self.rollout, x) for x in (log_ratio, self.mask))
            log_ratio = (sums / counts)[self.rollout]
        ratio = log_ratio.exp()
        gain = torch.minimum(ratio * self.advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * self.advantage)
        return -(gain * self.mask).sum()
