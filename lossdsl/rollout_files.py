"""Rollouts on disk: JSON Lines, one rollout a line."""

import collections
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import attrs

from lossdsl.errors import RolloutError, suggest
from lossdsl.files import replacing
from lossdsl.parts import default_of
from lossdsl.rollouts import Rollout, Span

FORMAT = 1
MAX_LINE_CHARACTERS = 2**28

_Record = TypeVar("_Record", Rollout, Span)
_DEFAULTS = {cls: {field.name: default_of(field) for field in attrs.fields(cls)} for cls in (Rollout, Span)}


def read_rollouts(path: str | os.PathLike[str]) -> list[Rollout]:
    return [rollout for _, rollout in numbered_rollouts(Path(path))]


def write_rollouts(path: str | os.PathLike[str], rollouts: Iterable[Rollout]) -> None:
    """Replaces the file at `path`, which is left as it was if writing fails."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with replacing(Path(path)) as file:
        for rollout in rollouts:
            record = {"format": FORMAT, **_stated(rollout), "spans": [_stated(span) for span in rollout.spans]}
            record["reward"] = rollout.reward
            try:
                line = json.dumps(record, separators=(",", ":"), default=_to_json)
            except (TypeError, ValueError, RecursionError) as error:
                raise RolloutError(f"rollout {rollout.id!r} cannot be written as JSON: {error}") from error
            if "NaN" in line or "Infinity" in line:  # which are not JSON, and which null means here
                line = json.dumps(json.loads(line, parse_constant=lambda _: None), separators=(",", ":"))
            file.write(line + "\n")


def numbered_rollouts(path: Path) -> Iterator[tuple[int, Rollout]]:
    """Each rollout with the number of its line."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
                if not line.isspace():
                    try:
                        yield number, _parse(line)
                    except RolloutError as error:
                        raise RolloutError(f"{path}:{number}: {error}") from error
    except OSError as error:
        raise RolloutError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise RolloutError(f"{path}: not UTF-8 text; save it as UTF-8") from error


def _parse(line: str) -> Rollout:
    if len(line) > MAX_LINE_CHARACTERS:
        raise RolloutError(f"the line is longer than the limit of {MAX_LINE_CHARACTERS:,} characters")
    try:
        record = json.loads(line, object_pairs_hook=_without_repeats)
    except RolloutError:
        raise
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise RolloutError(f"not JSON ({cause}); each line must hold one whole rollout") from error
    if isinstance(record, dict):
        if (version := record.pop("format", None)) not in (None, FORMAT) or version is True:
            raise RolloutError(f"format {version!r:.20} is unknown to this lossdsl, which reads format {FORMAT}")
        if isinstance(spans := record.get("spans"), list):
            record["spans"] = [_span(index, span) for index, span in enumerate(spans)]
        for key in ("id", "group_id"):
            if type(record.get(key)) is int:
                record[key] = str(record[key])
    return _build(Rollout, record)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        ((key, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
        raise RolloutError(f"the key {key!r:.80} is given twice; keep one")
    return record


def _span(index: int, record: object) -> Span:
    try:
        return _build(Span, record)
    except RolloutError as error:
        raise RolloutError(f"spans[{index}]: {error}") from error


def _build(cls: type[_Record], record: object) -> _Record:
    if not isinstance(record, dict):
        raise RolloutError(f"expected a JSON object, not {record!r:.40}")
    defaults = _DEFAULTS[cls]
    for key in record.keys() - defaults.keys():
        raise RolloutError(f"unknown key {key!r:.80}; {suggest(key, defaults)}")
    # Table libraries write null for a field that a row lacks, and 5.0 for 5 in a column that has one.
    stated = {key: value for key, value in record.items() if value is not None}
    for key in stated.keys() & {"parent", "policy_version"}:
        stated[key] = _whole(stated[key])
    if isinstance(ids := stated.get("token_ids"), list) and float in set(map(type, ids)):
        stated["token_ids"] = [_whole(token) for token in ids]
    if missing := [key for key, default in defaults.items() if default is attrs.NOTHING and key not in stated]:
        raise RolloutError(f"missing {' and '.join(map(repr, missing))}")
    return cls(**stated)


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _stated(record: Rollout | Span) -> dict[str, Any]:
    return {
        key: value for key, default in _DEFAULTS[type(record)].items() if (value := getattr(record, key)) != default
    }


def _to_json(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")
