"""A spec as people write it: a header for each top-level table, and each part inline."""

from typing import Any

import tomli_w


def spec_text(tables: dict[str, Any]) -> str:
    """Keys that hold None are left out."""
    headed = {key: value for key, value in tables.items() if isinstance(value, dict) or key in ("losses", "envs")}
    sections = [_pairs({key: value for key, value in tables.items() if key not in headed})]
    for key, value in headed.items():
        header, entries = (f"[{key}]", [value]) if isinstance(value, dict) else (f"[[{key}]]", value)
        sections += [[header, *pairs] for pairs in map(_pairs, entries) if pairs]
    return "\n\n".join("\n".join(section) for section in sections if section) + "\n"


def _pairs(table: dict[str, Any]) -> list[str]:
    return [
        f"{tomli_w.dumps({str(key): 0}).removesuffix(' = 0' + chr(10))} = {inline(value)}"
        for key, value in table.items()
        if value is not None
    ]


def inline(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(_pairs(value))} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(inline, value))}]"
    text = tomli_w.dumps({"key": value}).removeprefix("key = ").removesuffix("\n")
    return "".join(letter if letter.isprintable() else f"\\U{ord(letter):08x}" for letter in text)
