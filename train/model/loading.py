"""Loads a policy by its settings."""

from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from lossdsl.errors import ModelError
from lossdsl.spec.settings import ModelSettings, TrainerSettings
from lossdsl.train.model.policy import Policy


def load_policy(model: ModelSettings, trainer: TrainerSettings, *, frozen: bool = False) -> Policy:
    """The model that `model.name` names, in fp32 on the CPU. A `frozen` one only scores."""
    if model.name is None:
        raise ModelError("model.name is not set: give a Hugging Face model name or a folder")
    name = str(model.name)
    if Path(name).is_absolute() and not (Path(name) / "config.json").is_file():
        raise ModelError(f"cannot load the model {name!r}: it is not a folder with a config.json")
    try:
        result: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=model.trust_remote_code, output_loading_info=True
        )
    except (OSError, ValueError, RuntimeError, ImportError, SafetensorError) as error:
        raise ModelError(f"cannot load the model {name!r}: {error}") from error
    loaded, report = result
    if missing := sorted(report["missing_keys"]):
        # transformers would fill them at random, and differently on each rank.
        raise ModelError(f"the model {name!r} lacks {len(missing)} of its weights, such as {missing[0]}")
    return Policy(loaded, model, trainer, frozen=frozen)
