"""Picks a backend for the run's settings and opens it."""

import asyncio
from pathlib import Path

import torch

from lossdsl.spec.settings import ModelSettings, SamplerSettings
from lossdsl.train.samplers.base import Sampler
from lossdsl.train.samplers.in_process import InProcessSampler


async def open_sampler(
    model: ModelSettings, settings: SamplerSettings, *, device: torch.device, max_length: int, work_dir: Path
) -> Sampler:
    return await asyncio.to_thread(InProcessSampler.load, model, device, max_length)
