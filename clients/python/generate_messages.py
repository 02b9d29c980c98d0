"""Prints src/tender/messages.py, from docs/asyncapi.json. clients/regenerate runs it."""

import json
import keyword
import textwrap
from pathlib import Path
from typing import Any

DOCUMENT = Path(__file__).resolve().parents[2] / "docs/asyncapi.json"
SCHEMAS: dict[str, Any] = json.loads(DOCUMENT.read_text())["components"]["schemas"]
SIMPLE = {
    "string": "str",
    "integer": "int",
    "number": "float",
    "boolean": "bool",
    "null": "None",
}
HEAD = '''"""Tender's messages. Generated from docs/asyncapi.json: run clients/regenerate.

States, reasons and codes are plain strings, since later releases may add to them.
"""

from __future__ import annotations

from dataclasses import dataclass, field
'''


def annotation(schema: dict[str, Any]) -> str:
    if "$ref" in schema:
        name: str = schema["$ref"].rsplit("/", 1)[1]
        return name if SCHEMAS[name]["type"] == "object" else annotation(SCHEMAS[name])
    kind = schema.get("type")
    if kind is None:
        return " | ".join(map(annotation, schema.get("allOf") or schema["anyOf"]))
    if isinstance(kind, list):
        return " | ".join(annotation({**schema, "type": one}) for one in kind)
    if kind == "array":
        return f"list[{annotation(schema['items'])}]"
    if kind == "object":
        return f"dict[str, {annotation(schema['additionalProperties'])}]"
    if kind == "string" and schema.get("contentEncoding") == "base64":
        return "bytes"
    return SIMPLE[kind]


def default(hint: str) -> str:
    """What Rust's `Default` gives, as every field that may be left out has."""
    if hint.endswith("| None"):
        return "None"
    plain = {"str": '""', "bytes": 'b""', "int": "0", "float": "0", "bool": "False"}
    if hint in plain:
        return plain[hint]
    maker = hint.split("[")[0] if "[" in hint else f"lambda: {hint}()"
    return f"field(default_factory={maker})"


def docstring(schema: dict[str, Any]) -> list[str]:
    text = schema.get("description", "").replace('"', "'")
    lines = [f"    {line}" for line in textwrap.wrap(text, 78)]
    if lines:
        lines[0] = '    """' + lines[0].lstrip()
        lines[-1] += '"""'
    return lines


def message(name: str, schema: dict[str, Any]) -> str:
    fields = []
    required = schema.get("required", [])
    properties = schema.get("properties", {})
    for key in sorted(properties, key=lambda key: (key not in required, key)):
        hint = annotation(properties[key])
        line = f"    {key}{'_' * keyword.iskeyword(key)}: {hint}"
        if key not in required:
            line += f" = {default(hint)}"
        elif "Secret" in json.dumps(properties[key]):
            line += " = field(repr=False)"
        fields += [line, *docstring(properties[key])]
    parts = ["\n".join(part) for part in (docstring(schema), fields) if part]
    body = "\n\n".join(parts) or "    pass"
    return f"@dataclass(kw_only=True, slots=True)\nclass {name}:\n{body}\n"


def module() -> str:
    objects = {name: it for name, it in SCHEMAS.items() if it["type"] == "object"}
    return "\n\n".join([HEAD, *(message(*item) for item in sorted(objects.items()))])


if __name__ == "__main__":
    print(module(), end="")
