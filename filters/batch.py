from typing import Any, ClassVar

import attrs

from lossdsl.parts import Part


@attrs.frozen
class BatchFilter(Part):
    registry: ClassVar[dict[str, type[Any]]] = {}


@attrs.frozen
class ZeroAdvantage(BatchFilter):
    tag = "zero_advantage"
