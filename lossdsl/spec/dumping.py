"""From attrs classes back to plain values: for the fingerprint, and for the `spec.toml` of a run."""

import re
from pathlib import Path
from typing import Any

import attrs

from lossdsl.custom import CustomFunction
from lossdsl.parts import Part, default_of, keys_of

REDACTED = "<redacted>"
_SECRET_KEY = re.compile(
    r"(^|[-_])(api_?keys?|(access|secret|private)[-_]key|token|secrets?|passwd|password|auth|authorization|credentials?)$"
    r"|api-key$|^key$",
    re.IGNORECASE,
)
_URL_LOGIN = re.compile(r"(?<=://)[^/@\s]+@")


def identity(value: Any) -> Any:
    """What makes two objectives the same. Defaults are left out, so that a new parameter changes no fingerprint."""
    if isinstance(value, tuple):
        return [identity(item) for item in value]
    if not attrs.has(type(value)):
        return value
    fields = [field for field in attrs.fields(type(value)) if getattr(value, field.name) != default_of(field)]
    described = {field.name: identity(getattr(value, field.name)) for field in fields}
    if isinstance(value, CustomFunction):
        described["import_path"] = value.digest
    return described | {"type": value.tag} if isinstance(value, Part) else described


def unstructure(value: Any) -> Any:
    """The TOML values that load as `value`, with every default written out."""
    if isinstance(value, tuple | list):
        return [unstructure(item) for item in value]
    if isinstance(value, dict):
        return {key: unstructure(item) for key, item in value.items() if item is not None}
    if not attrs.has(type(value)):
        return str(value) if isinstance(value, Path) else value
    table = unstructure({key: getattr(value, key) for key in keys_of(type(value))})
    if not isinstance(value, Part):
        return table
    return {"type": value.tag, **table} if table else value.tag


def without_secrets(value: Any, key: str = "") -> Any:
    """Plain values with passwords, keys and tokens taken out, as far as their names give them away."""
    if isinstance(value, dict):
        return {name: without_secrets(item, name) for name, item in value.items()}
    if isinstance(value, list):  # in a list of arguments, a flag names the value after it
        flags = [item if isinstance(item, str) and item.startswith("--") else key for item in ["", *value]]
        return [without_secrets(item, flag) for item, flag in zip(value, flags, strict=False)]
    if not isinstance(value, str):
        return value
    flag, equals, _ = value.partition("=")
    if equals and flag.startswith("--") and _SECRET_KEY.search(flag):
        return f"{flag}={REDACTED}"
    return REDACTED if _SECRET_KEY.search(key) else _URL_LOGIN.sub("", value)
