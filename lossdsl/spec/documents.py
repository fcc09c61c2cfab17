"""Reading a spec's files: following `extends` and applying overrides, to get one table."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import tomli

from lossdsl.errors import Problem, SpecError, suggest
from lossdsl.spec.merging import merge, merge_env
from lossdsl.spec.origins import Origin, Source, Table, Text, entry_name, located

RECIPES = Path(__file__).parent.parent / "recipes"
MAX_CHARACTERS = 2**20
MAX_EXTENDS = 32

SpecSource = str | os.PathLike[str] | Mapping[str, Any]


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.toml"))


def read_document(source: SpecSource, overrides: Sequence[str]) -> Table:
    if isinstance(source, Mapping):
        table = located(dict(source), Origin(Source("<dict>", Path.cwd())))
        document = _extended(table, ())
    else:
        document = _read(_find(os.fspath(source), Path(), None), (), None)
    origin = document.origin
    problems: list[Problem] = []
    added = {_new_entry(override) for override in overrides}
    for override in overrides:
        try:
            document = merge(document, _override(override, document, added))
        except SpecError as error:
            problems += error.problems
    if problems:
        raise SpecError(*problems)
    document.origin = origin
    if isinstance(losses := document.get("losses"), list) and len(_primaries(losses)) > 1:
        document["losses"] = [term for term in losses if getattr(term, "origin", None) != _IMPLIED["losses"][0].origin]
    return document


# A file with no `losses` has one `rl` term, until a file that extends it names another primary.
_IMPLIED = located({"losses": [{"type": "rl"}]}, Origin(Source("the default", RECIPES)))


def _primaries(losses: list[Any]) -> list[Table]:
    return [term for term in losses if isinstance(term, Table) and term.get("type") in ("rl", "custom")]


def _refuse(cause: str, origin: Origin | None, file: object) -> SpecError:
    return SpecError(origin.problem(f"{file}: {cause}") if origin else Problem(cause, file=str(file)))


def _find(name: str, folder: Path, origin: Origin | None) -> Path:
    path = Path(os.path.normpath(folder / os.path.expanduser(name)))  # noqa: PTH111 (Path's raises on an unknown user)
    if name in recipe_names() and not os.path.isfile(path):  # noqa: PTH113 (Path's raises on an overlong name)
        return RECIPES / f"{name}.toml"
    if not os.path.exists(path):  # noqa: PTH110
        if name.endswith(".toml") or "/" in name:
            raise _refuse(
                f"no such file{'; paths are relative to the file that holds them' * bool(origin)}", origin, path
            )
        raise _refuse(f"no such file or recipe; {suggest(name, recipe_names())}", origin, name)
    return path


def _read(path: Path, chain: tuple[Path, ...], origin: Origin | None, *, env: bool = False) -> Table:
    if path.resolve() in chain:
        cycle = " -> ".join(link.name for link in (*chain[chain.index(path.resolve()) :], path))
        raise _refuse(f"extends forms a cycle: {cycle}", origin, path)
    if len(chain) > MAX_EXTENDS:
        raise _refuse(f"extends goes deeper than the limit of {MAX_EXTENDS} files", origin, path)
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
        if len(text) > MAX_CHARACTERS:
            raise _refuse(f"longer than the limit of {MAX_CHARACTERS:,} characters", origin, path)
        parsed = tomli.loads(text)
    except OSError as error:
        raise _refuse(str(error.strerror), origin, path) from error
    except UnicodeDecodeError as error:
        raise _refuse("not UTF-8 text; save it as UTF-8", origin, path) from error
    except tomli.TOMLDecodeError as error:
        line = text.split("\n")[error.lineno - 1].strip()[:100]
        cause = f"not valid TOML: {error.msg} at column {error.colno} of {line!r}"
        raise SpecError(Problem(cause, file=str(path), line=error.lineno)) from error
    except (RecursionError, ValueError) as error:
        raise _refuse(f"not valid TOML: {error}", origin, path) from error
    name = f"recipe {path.stem}" if path.parent == RECIPES else str(path)
    table = located(parsed, Origin(Source(name, path.absolute().parent, text)))
    return _extended(table, (*chain, path.resolve()), env=env)


def _extended(table: Table, chain: tuple[Path, ...], *, env: bool = False) -> Table:
    """A spec or an environment, merged onto what it extends."""
    if not env and isinstance(envs := table.get("envs"), list):
        table["envs"] = [_extended(entry, chain, env=True) if isinstance(entry, Table) else entry for entry in envs]
    if "extends" not in table:
        return table if env or "losses" in table else merge(_IMPLIED, table)
    name, origin = table["extends"], table.origin_of("extends")
    if not isinstance(name, Text):
        raise SpecError(origin.problem(f"must be a recipe's name or a path, in quotes, not {name!r}"))
    folder = Path(origin.source.name).parent if chain and origin.source.folder != RECIPES else origin.source.folder
    base = _read(_find(name, folder, origin), chain, origin, env=env)
    return (merge_env if env else merge)(base, table.without("extends"))


def _parse_override(override: str) -> tuple[list[str], Any]:
    key, equals, text = override.partition("=")
    try:
        nested: Any = tomli.loads(f"{key} = 0") if equals and "\n" not in key else {}
    except (ValueError, RecursionError):
        nested = {}
    if not nested:
        raise SpecError(Problem("write an override as key.path=value", override, "command line"))
    steps = []
    while isinstance(nested, dict):
        ((step, nested),) = nested.items()
        steps.append(step)
    try:
        return steps, tomli.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError) as error:
        if text.lstrip().startswith(("[", "{")):
            cause = f"{text!r:.80} is not valid TOML; strings in a list or table need quotes that the shell keeps"
            raise SpecError(Problem(cause, key, "command line")) from error
        return steps, text  # a bare word needs no quotes


def _new_entry(override: str) -> tuple[str, ...]:
    """The term or environment that an override defines, as opposed to one that it only changes."""
    try:
        steps, value = _parse_override(override)
    except SpecError:
        return ()
    keys = {*steps[2:3]} or set(value if isinstance(value, dict) else ())
    return tuple(steps[:2]) if keys & ({"type", "loss"} if steps[0] == "losses" else {"type", "path"}) else ()


def _override(override: str, document: Table, added: set[tuple[str, ...]]) -> Table:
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
    if isinstance(envs := table.get("envs"), list):
        table["envs"] = [_extended(entry, (), env=True) if isinstance(entry, Table) else entry for entry in envs]
    return table
