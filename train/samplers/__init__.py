"""Samplers: token ids in, token ids out, from vLLM or from transformers."""

from lossdsl.train.samplers.base import Completion, Request, Sampler, Weights
from lossdsl.train.samplers.opening import changed_keys, open_sampler, sampler_problems
from lossdsl.train.samplers.vllm.scoring import score_with_server

__all__ = [
    "Completion",
    "Request",
    "Sampler",
    "Weights",
    "changed_keys",
    "open_sampler",
    "sampler_problems",
    "score_with_server",
]
