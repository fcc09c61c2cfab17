"""The policy: a transformers model behind shared-prefix packing, the fused head and FSDP."""

from lossdsl.train.model.loading import load_policy
from lossdsl.train.model.policy import Policy
from lossdsl.train.model.probe import ComputePath

__all__ = ["ComputePath", "Policy", "load_policy"]
