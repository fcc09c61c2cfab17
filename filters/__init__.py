"""Token and rollout filters. A module added to this folder is found without being listed."""

import importlib
import pkgutil

from lossdsl.filters.base import Filter
from lossdsl.filters.batch import BatchFilter

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["BatchFilter", "Filter"]
