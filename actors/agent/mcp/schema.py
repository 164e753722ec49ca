"""Converts a server's JSON schema to the subset that every provider accepts, and a model's arguments back.

A value that the subset cannot describe, such as a map, a union or a recursive type, is passed as JSON text.
"""

import json
import re
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from shipfold.actors.sandbox.command import truncate_middle
from shipfold.events.value_objects import compute_digest

type JsonSchema = dict[str, Any]

_MAX_DEPTH = 8
_MAX_NODE_COUNT = 1000  # Inlining references can grow a schema exponentially.
_MAX_SCHEMA_CHARACTERS = 30_000
_MAX_DESCRIPTION_CHARACTERS = 2000
_MAX_PROPERTY_NAME_LENGTH = 64
_DIGEST_LENGTH = 8
_SCALAR_TYPES = ("string", "integer", "number", "boolean")
_CONSTRAINT_KEYWORDS = (
    *("default", "format", "pattern", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("minLength", "maxLength", "minItems", "maxItems"),
)


@dataclass(frozen=True)
class PortableSchema:
    """A converted schema, and what is needed to convert a value of it back."""

    schema: JsonSchema
    original_name: str = ""  # Of a property.
    properties: dict[str, PortableSchema] = field(default_factory=dict)
    items: PortableSchema | None = None
    is_json_text: bool = False
    is_placeholder: bool = False  # A property that the server does not have.

    def restore_value(self, value: Any) -> Any:
        """Return `value` as the server expects it. An invalid value is unchanged, for the server to reject."""
        if self.is_json_text and isinstance(value, str):
            with suppress(ValueError, RecursionError):
                return json.loads(value)
        if self.items and isinstance(value, list):
            return [self.items.restore_value(element) for element in value]
        if self.properties and isinstance(value, dict):
            restored = {name: child for name, child in value.items() if name not in self.properties}
            for name, property_schema in self.properties.items():
                if name in value and not property_schema.is_placeholder:
                    restored[property_schema.original_name] = property_schema.restore_value(value[name])
            return restored
        return value


def build_identifier(name: str, max_length: int, used_names: Container[str]) -> str:
    """Return `name` as an ASCII identifier of at most `max_length` characters that is not in `used_names`."""
    base_identifier = re.sub(r"\W", "_", name, flags=re.ASCII)
    if not re.match("[A-Za-z_]", base_identifier):
        base_identifier = f"_{base_identifier}"
    identifier = base_identifier
    while len(identifier) > max_length or identifier in used_names:
        digest = compute_digest(name, identifier)[:_DIGEST_LENGTH]
        identifier = f"{base_identifier[: max_length - _DIGEST_LENGTH - 1]}_{digest}"
    return identifier


def convert_input_schema(input_schema: JsonSchema) -> PortableSchema:
    """Return the portable form of a tool's `input_schema`. Its root is an object with at least one property.

    The deepest levels of an oversized schema become JSON text.
    """
    for max_depth in range(_MAX_DEPTH, 0, -1):
        converted = _convert_root(input_schema, max_depth)
        if len(json.dumps(converted.schema)) <= _MAX_SCHEMA_CHARACTERS:
            break
    if converted.properties:
        return converted
    # Gemini rejects an object without properties.
    placeholder = PortableSchema({"type": "string", "description": "Omit this argument."}, is_placeholder=True)
    return PortableSchema(
        converted.schema | {"properties": {"unused": placeholder.schema}}, properties={"unused": placeholder}
    )


def _convert_root(input_schema: JsonSchema, max_depth: int) -> PortableSchema:
    converter = _SchemaConverter(input_schema, max_depth)
    root = converter.resolve_node(input_schema)
    properties = _get_object(root, "properties")
    for variant in _list_variants(root):  # The alternatives' properties are all optional.
        properties = _get_object(converter.resolve_node(variant), "properties") | properties
    return converter.convert_object(root | {"properties": properties}, "", ())


@dataclass
class _SchemaConverter:
    document: JsonSchema
    max_depth: int
    node_count: int = 0

    def resolve_node(self, node: Any, depth: int = 0) -> JsonSchema:
        """Return `node` with its `$ref`, its `allOf` and a union with null replaced by their keywords."""
        self.node_count += 1
        if not isinstance(node, dict) or depth > _MAX_DEPTH or self.node_count > _MAX_NODE_COUNT:
            return {}
        parts = list(_get_array(node, "allOf"))
        resolved_keywords = {"$ref", "allOf"}
        if isinstance(node.get("$ref"), str):
            parts.append(self._find_reference(node["$ref"]))
        if len(variants := _list_variants(node)) == 1:
            parts += variants
            resolved_keywords |= {"anyOf", "oneOf"}
        own_keywords = {key: value for key, value in node.items() if key not in resolved_keywords}
        merged: JsonSchema = {}
        for part in (*(self.resolve_node(part, depth + 1) for part in parts), own_keywords):
            properties = _get_object(merged, "properties") | _get_object(part, "properties")
            required = _get_array(merged, "required") + _get_array(part, "required")
            merged |= part
            if properties:
                merged |= {"properties": properties, "required": required}
        return merged

    def _find_reference(self, reference: str) -> Any:
        """Return the node at the JSON pointer `reference`, or None if it is not in this document."""
        if not reference.startswith("#"):
            return None
        node: Any = self.document
        for segment in reference.split("/")[1:]:
            key = segment.replace("~1", "/").replace("~0", "~")
            if isinstance(node, list):
                node = {str(index): element for index, element in enumerate(node)}
            node = node.get(key) if isinstance(node, dict) else None
        return node

    def convert_object(self, node: JsonSchema, name: str, ancestors: tuple[JsonSchema, ...]) -> PortableSchema:
        properties: dict[str, PortableSchema] = {}
        required_names = []
        for original_name, child in _get_object(node, "properties").items():
            portable_name = build_identifier(original_name, _MAX_PROPERTY_NAME_LENGTH, properties)
            properties[portable_name] = self._convert_node(child, original_name, (*ancestors, node))
            if original_name in _get_array(node, "required"):
                required_names.append(portable_name)
        schema = _build_schema("object", node)
        schema["properties"] = {key: child.schema for key, child in properties.items()}
        if required_names:
            schema["required"] = required_names
        return PortableSchema(schema, name, properties)

    def _convert_node(self, raw_node: Any, name: str, ancestors: tuple[JsonSchema, ...]) -> PortableSchema:
        node = self.resolve_node(raw_node)
        values = [value for value in _get_array(node, "enum") if value is not None]
        if "const" in node:
            values = [node["const"]]
        if values and all(isinstance(value, str) and value for value in values):
            return PortableSchema(_build_schema("string", node) | {"enum": values}, name)
        type_name = _get_type_name(node)
        if type_name in _SCALAR_TYPES:
            note = f"One of {json.dumps(values)}." if values else ""
            return PortableSchema(_build_schema(type_name, node, note), name)
        if len(ancestors) < self.max_depth and node not in ancestors and not _list_variants(node):
            is_map = bool(node.get("additionalProperties") or node.get("patternProperties"))
            if type_name == "object" and _get_object(node, "properties") and not is_map:
                return self.convert_object(node, name, ancestors)
            if type_name == "array" and _get_object(node, "items") and "prefixItems" not in node:
                items = self._convert_node(node["items"], "", (*ancestors, node))
                return PortableSchema(_build_schema("array", node) | {"items": items.schema}, name, items=items)
        keywords = {key: value for key, value in node.items() if key not in ("description", "title", "$defs")}
        if variants := _list_variants(node):
            keywords = {"anyOf": [self.resolve_node(variant) for variant in variants]}
        note = f"A value encoded as JSON text, with the schema {json.dumps(keywords)}"
        return PortableSchema(_build_schema("string", node, note), name, is_json_text=True)


def _get_object(node: JsonSchema, keyword: str) -> JsonSchema:
    value = node.get(keyword)
    return value if isinstance(value, dict) else {}


def _get_array(node: JsonSchema, keyword: str) -> list[Any]:
    value = node.get(keyword)
    return value if isinstance(value, list) else []


def _list_variants(node: JsonSchema) -> list[Any]:
    """Return the alternatives of a union, except null."""
    variants = _get_array(node, "anyOf") + _get_array(node, "oneOf")
    return [variant for variant in variants if not (isinstance(variant, dict) and variant.get("type") == "null")]


def _get_type_name(node: JsonSchema) -> str:
    """Return the only type of `node` other than null, or an empty string if it has none or several."""
    default_type = "object" if "properties" in node else ""
    type_names = [name for name in _get_array(node, "type") or [node.get("type", default_type)] if name != "null"]
    return str(type_names[0]) if len(type_names) == 1 else ""


def _build_schema(type_name: str, node: JsonSchema, note: str = "") -> JsonSchema:
    """Return a schema of `type_name`, whose description has that of `node`, `note` and the constraints."""
    constraints = [f"{key}: {json.dumps(node[key])}" for key in _CONSTRAINT_KEYWORDS if node.get(key) is not None]
    sentences = [str(node.get("description") or ""), note, f"({', '.join(constraints)})" if constraints else ""]
    if description := " ".join(filter(None, sentences)):
        return {"type": type_name, "description": truncate_middle(description, _MAX_DESCRIPTION_CHARACTERS)}
    return {"type": type_name}
