"""RL post-training with the objective written as a TOML list of loss terms."""

import importlib
from typing import TYPE_CHECKING, Any

from lossdsl.errors import (
    CustomPartError,
    DataError,
    Error,
    MissingInputError,
    ModelError,
    RolloutError,
    RunError,
    RunFolderError,
    SamplerError,
    ShapeError,
    SpecError,
)
from lossdsl.objective import Objective, compile
from lossdsl.padded import from_padded, unpad
from lossdsl.rollout_files import read_rollouts, write_rollouts
from lossdsl.rollouts import Rollout, Span
from lossdsl.spec import Spec, load

if TYPE_CHECKING:
    from lossdsl import train
    from lossdsl.batch import Batch
    from lossdsl.evaluation import Output

__all__ = [
    "Batch",
    "CustomPartError",
    "DataError",
    "Error",
    "MissingInputError",
    "ModelError",
    "Objective",
    "Output",
    "Rollout",
    "RolloutError",
    "RunError",
    "RunFolderError",
    "SamplerError",
    "ShapeError",
    "Span",
    "Spec",
    "SpecError",
    "compile",
    "from_padded",
    "load",
    "read_rollouts",
    "train",
    "unpad",
    "write_rollouts",
]


def __getattr__(name: str) -> Any:
    """What needs torch is imported on first use."""
    if name == "train":
        return importlib.import_module("lossdsl.train")
    if module := {"Batch": "batch", "Output": "evaluation"}.get(name):
        return getattr(importlib.import_module(f"lossdsl.{module}"), name)
    raise AttributeError(f"module 'lossdsl' has no attribute {name!r}")
