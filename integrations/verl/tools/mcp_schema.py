"""An MCP tool's JSON Schema as verl's tool schema, with nothing stripped."""

import copy
from typing import Any

import mcp_types
from pydantic import PrivateAttr
from verl.tools.schemas import OpenAIFunctionToolSchema


class WholeToolSchema(OpenAIFunctionToolSchema):
    """verl's class keeps only a property's `type`, `description` and `enum`, and rejects one without a type.

    The prompt is built from `model_dump()`, which here gives the whole schema. verl's parsers read the fields.
    """

    _parameters: dict[str, Any] = PrivateAttr(default_factory=dict)

    def model_dump(self, **options: Any) -> dict[str, Any]:
        dumped: dict[str, Any] = super().model_dump(**options)
        dumped["function"]["parameters"] = copy.deepcopy(self._parameters)
        return dumped


def tool_schema_of(tool: mcp_types.Tool) -> WholeToolSchema:
    parameters = dict(tool.input_schema)
    parameters.setdefault("type", "object")
    parameters["properties"] = parameters.get("properties") or {}  # Chat templates loop over it.
    plain = {
        "type": "object",
        "properties": {name: {"type": _type_of(item, parameters)} for name, item in parameters["properties"].items()},
        "required": parameters.get("required") or [],
    }
    function = {"name": tool.name, "description": tool.description or "", "parameters": plain}
    schema = WholeToolSchema(type="function", function=function)
    schema._parameters = parameters
    return schema


def _type_of(schema: Any, root: dict[str, Any]) -> str:
    """The one type to which the parsers of XML-like formats should convert an argument's text."""
    types = _types(schema, root, set()) - {"null"}
    if types == {"integer", "number"}:
        return "number"
    # For a union, "object" makes them try JSON and fall back to the text.
    return "string" if not types else types.pop() if len(types) == 1 else "object"


def _types(schema: Any, root: dict[str, Any], followed: set[str]) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    if declared := schema.get("type"):
        return set(map(str, declared)) if isinstance(declared, list) else {str(declared)}
    if isinstance(reference := schema.get("$ref"), str) and reference not in followed:
        followed.add(reference)
        target: Any = root
        for part in reference.split("/")[1:]:
            target = target.get(part) if isinstance(target, dict) else None
        return _types(target, root, followed)
    if values := schema.get("enum") or ([schema["const"]] if "const" in schema else None):
        return {_JSON_TYPES.get(type(value), "object") for value in values}
    options = [option for key in ("anyOf", "oneOf", "allOf") for option in schema.get(key) or []]
    return {kind for option in options for kind in _types(option, root, followed)}


_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", type(None): "null"}
