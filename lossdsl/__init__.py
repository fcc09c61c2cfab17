"""RL post-training with the objective written as a TOML list of loss terms."""

from lossdsl.errors import Error
from lossdsl.rollouts import Rollout, Span

__all__ = ["Error", "Rollout", "Span"]
