"""Training under Lightning. Names load on first use, because reward workers import this package without torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lossdsl.train.data import RolloutData
    from lossdsl.train.environments import Episode
    from lossdsl.train.module import PolicyModule
    from lossdsl.train.run.fitting import fit
    from lossdsl.train.strategy import fsdp

__all__ = ["Episode", "PolicyModule", "RolloutData", "fit", "fsdp"]

_MODULES = {
    "Episode": "environments",
    "PolicyModule": "module",
    "RolloutData": "data",
    "fit": "run.fitting",
    "fsdp": "strategy",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
