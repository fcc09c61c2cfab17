"""The command line and environment of the server that a run starts."""

import os
import shlex
import sysconfig
from pathlib import Path

import torch

from lossdsl.spec.settings import ModelSettings, SamplerSettings
from lossdsl.spec.vllm_args import PARALLEL_FLAGS, flag_names

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the limits that vLLM accepts
_SHARED_GPU_FRACTION = 0.4

# vLLM's workers would take the trainer's ranks for their own, and sleep mode needs the default allocator.
_TRAINER_VARIABLES = (
    *("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE"),
    *("ROLE_", "MASTER_", "TORCHELASTIC_", "PL_", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "VLLM_API_KEY"),
)
_SERVER_VARIABLES = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def serve_command() -> list[str]:
    """`vllm serve`, or what stands in for it. Empty if there is neither."""
    if custom := os.environ.get("LOSSDSL_VLLM_COMMAND"):
        return shlex.split(custom)
    script = Path(sysconfig.get_path("scripts"), "vllm")
    return [str(script), "serve"] if script.exists() else []


def shares_gpu(settings: SamplerSettings, device: torch.device) -> bool:
    return device.type == "cuda" and not settings.gpus and not settings.urls


def takes_turns(settings: SamplerSettings, device: torch.device) -> bool:
    """Whether the server sleeps while the trainer works. One that samples ahead must stay awake."""
    return shares_gpu(settings, device) and settings.max_staleness == 0


def server_arguments(
    model: ModelSettings, settings: SamplerSettings, device: torch.device, max_length: int
) -> list[str]:
    arguments = [
        str(model.name),
        *("--served-model-name", "policy"),
        *("--max-model-len", str(max_length)),
        *("--generation-config", "vllm"),
        *("--logprobs-mode", "processed_logprobs"),
        "--disable-uvicorn-access-log",
    ]
    if model.trust_remote_code:
        arguments += ["--trust-remote-code"]
    if model.lora:
        rank = next(rank for rank in LORA_RANKS if rank >= model.lora.rank)
        arguments += ["--enable-lora", "--max-lora-rank", str(rank)]
    if device.type == "cuda" or settings.gpus:
        arguments += ["--dtype", "bfloat16"]  # as the trainer computes, whatever the checkpoint holds
    if shares_gpu(settings, device):
        arguments += ["--gpu-memory-utilization", str(_SHARED_GPU_FRACTION)]
    if takes_turns(settings, device):
        arguments += ["--enable-sleep-mode"]
    if not flag_names(settings.vllm_args) & PARALLEL_FLAGS and len(settings.gpus) > 1:
        arguments += ["--tensor-parallel-size", str(len(settings.gpus))]
    if settings.weight_transfer == "nccl":
        arguments += ["--weight-transfer-config", '{"backend": "nccl"}']
    return [*arguments, *settings.vllm_args]  # of two equal flags, the later counts


def server_environment(settings: SamplerSettings, device: torch.device) -> dict[str, str]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_TRAINER_VARIABLES)}
    if gpus := (device.index or 0,) if shares_gpu(settings, device) else settings.gpus:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(visible.split(",")[gpu] if visible else str(gpu) for gpu in gpus)
    return environment | _SERVER_VARIABLES
