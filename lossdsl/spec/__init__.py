"""The TOML language: reading, merging and checking a spec."""

from lossdsl.spec.documents import SpecSource
from lossdsl.spec.loading import dumps, load
from lossdsl.spec.spec import Spec

__all__ = ["Spec", "SpecSource", "dumps", "load"]
