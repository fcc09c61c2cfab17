"""What a user's function asks for, and whether it can be given that."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import attrs

from lossdsl.errors import DataError, suggest


@attrs.frozen
class Signature:
    named: dict[str, inspect.Parameter]
    takes_any: bool  # through `**kwargs`

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Signature":
        parameters = inspect.signature(function).parameters.values()
        named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
        return cls(named, any(p.kind is p.VAR_KEYWORD for p in parameters))

    def accepted(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in inputs.items() if self.takes_any or key in self.named}

    def requires(self, name: str) -> bool:
        return name in self.named and self.named[name].default is inspect.Parameter.empty

    def check(self, import_path: str, offers: Collection[str], kwargs: Collection[str]) -> None:
        for key in kwargs:
            if key not in self.named and not self.takes_any:
                hint = suggest(key, self.named.keys() - offers)
                raise DataError(f"{import_path} has no parameter {key!r} for kwargs; {hint}")
        for name, parameter in self.named.items():
            if parameter.kind is parameter.POSITIONAL_ONLY:
                raise DataError(f"{import_path} takes {name!r} by position only, but arguments are passed by name")
            if self.requires(name) and name not in offers and name not in kwargs:
                cause = f"{import_path} asks for {name!r}, which is not in kwargs and is no input"
                raise DataError(f"{cause}; {suggest(name, offers)}")


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def then(returned: Any, finish: Callable[[Any], Any]) -> Any:
    """`finish` of what a function returned, to be awaited if that was."""

    async def awaited() -> Any:
        return finish(await returned)

    return awaited() if inspect.isawaitable(returned) else finish(returned)
