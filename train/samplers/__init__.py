"""Samplers: token ids in, token ids out, from vLLM or from transformers."""

from lossdsl.train.samplers.base import Completion, Request, Sampler, Weights
from lossdsl.train.samplers.opening import open_sampler

__all__ = ["Completion", "Request", "Sampler", "Weights", "open_sampler"]
