"""The command line's `key.path=value`, as a table to merge onto a spec."""

import re
from pathlib import Path
from typing import Any

import attrs
import tomli

from lossdsl.errors import Problem, SpecError, suggest
from lossdsl.spec.merging import PART_KEYS
from lossdsl.spec.origins import Origin, Source, Table, entry_name, located


def _parse_override(override: str) -> tuple[list[str], Any]:
    key, equals, text = str(override).partition("=")
    try:
        nested: Any = tomli.loads(f"{key} = 0") if equals and not re.search(r"^\s*\[|\n", key) else {}
    except (ValueError, RecursionError):
        nested = {}
    if not nested:
        raise SpecError(Problem("write an override as key.path=value", key, "command line"))
    steps = []
    while isinstance(nested, dict):
        ((step, nested),) = nested.items()
        steps.append(step)
    return steps, _parse_value(key, text)


def _parse_value(key: str, text: str) -> Any:
    # Python's spellings, which TOML lacks. As strings they would reach `kwargs`, where "False" is true.
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"[-+]?(\.\d+|\d+\.)(e[-+]?\d+)?", text):
        return float(text)
    try:
        # In a list, so that nothing can follow the value: `1 # 2` is text, and not 1.
        value, _ = tomli.loads(f"value = [{text}, 0]")["value"]
    except (ValueError, RecursionError) as error:
        if text.lstrip().startswith(("[", "{")):
            cause = f"{text!r:.80} is not valid TOML; strings in a list or table need quotes that the shell keeps"
            raise SpecError(Problem(cause, key, "command line")) from error
        return text  # a bare word needs no quotes
    return value


def new_entry(override: str) -> tuple[str, ...]:
    """The term or environment that an override defines, as opposed to one that it only changes."""
    try:
        steps, value = _parse_override(override)
    except SpecError:
        return ()
    keys = {*steps[2:3]} or set(value if isinstance(value, dict) else ())
    return tuple(steps[:2]) if keys & ({"type", "loss"} if steps[0] == "losses" else {"type", "path"}) else ()


def sets_type(override: str) -> bool:
    try:
        steps, value = _parse_override(override)
    except SpecError:
        return False
    if isinstance(value, dict):
        return "type" in value and steps[-1] in PART_KEYS
    return steps[-1] == "type" or (steps[-1] in PART_KEYS and isinstance(value, str))


def override_table(override: str, document: Table, added: set[tuple[str, ...]]) -> Table:
    steps, value = _parse_override(override)
    origin = Origin(Source("command line", Path.cwd()))
    if steps[0] == "extends":
        raise SpecError(Problem("cannot be overridden; write it in a file", "extends", "command line"))
    if steps[0] in ("losses", "envs") and len(steps) > 1 and tuple(steps[:2]) not in added:
        entries = document.get(steps[0])
        names = {
            name for entry in (entries if isinstance(entries, list) else ()) if (name := entry_name(steps[0], entry))
        }
        if steps[1] not in names:
            cause = f"{steps[0]} has no {steps[1]!r}; {suggest(steps[1], names)} (to add one, set its type too)"
            raise SpecError(attrs.evolve(origin, key=".".join(steps)).problem(cause))
    for depth in reversed(range(len(steps))):
        named = depth and steps[depth - 1] in ("losses", "envs") and steps[: depth - 1 : 2] in ([], ["envs"])
        if named and isinstance(value, dict):
            value = [{"name" if steps[depth - 1] == "losses" else "id": steps[depth], **value}]
        else:
            value = {steps[depth]: value}
    table: Table = located(value, origin)
    return table
