"""Conversion of servers' schemas and names to those that every provider accepts."""

import json
import re

import pytest

from shipfold.actors.agent.mcp.schema import build_identifier, convert_input_schema
from tests.support.mock_providers import gemini

TREE = {"type": "object", "properties": {"children": {"type": "array", "items": {"$ref": "#/$defs/tree"}}}}


@pytest.mark.parametrize(
    ("schema", "model_value", "expected_value"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"type": ["integer", "null"], "enum": [1, 2]}, 2, 2),
        ({"const": "x"}, "x", "x"),
        ({"type": "string", "enum": ["", "a"]}, "", ""),
        ({"type": "object", "additionalProperties": {"type": "integer"}}, '{"a": 1}', {"a": 1}),
        ({"type": "object"}, {"a": 1}, {"a": 1}),
        ({"oneOf": [{"type": "string"}, {"type": "array"}]}, "[1]", [1]),
        ({"oneOf": [{"type": "string"}, {"type": "array"}]}, "plain", "plain"),
        ({"type": "array"}, "[true]", [True]),
        ({"$ref": "#/$defs/tree"}, {"children": ['{"children": []}']}, {"children": [{"children": []}]}),
        ({"$ref": "#/$defs/missing"}, "3", 3),
        ({"$ref": "#/properties/value"}, "3", 3),
        ({"allOf": [{"properties": {"$top": {"type": "integer"}}}], "required": ["x"]}, {"_top": 1}, {"$top": 1}),
        ({"type": 3, "properties": [], "enum": {}}, "null", None),
        (True, "{}", {}),
    ],
)
def test_converted_schema_is_portable_and_values_are_restored(schema, model_value, expected_value):
    converted = convert_input_schema({"properties": {"value": schema}, "$defs": {"tree": TREE}})
    gemini._validate_schema(converted.schema)
    assert converted.restore_value({"value": model_value}) == {"value": expected_value}


def test_root_union_becomes_an_object_and_constraints_are_described():
    variants = [{"properties": {name: {"type": "integer", "minimum": 1}}, "required": [name]} for name in "ab"]
    expected_property = {"type": "integer", "description": "(minimum: 1)"}
    expected_schema = {"type": "object", "properties": {"a": expected_property, "b": expected_property}}
    assert convert_input_schema({"oneOf": variants}).schema == expected_schema


def test_tool_without_arguments_has_a_placeholder_that_is_not_sent():
    converted = convert_input_schema({"type": "object"})
    gemini._validate_schema(converted.schema)
    assert converted.restore_value({"unused": ""}) == {}


def test_exponential_references_are_bounded():
    definitions = {
        str(level): {"properties": {f"p{index}": {"$ref": f"#/$defs/{level + 1}"} for index in range(20)}}
        for level in range(20)
    }
    assert len(json.dumps(convert_input_schema({"$ref": "#/$defs/0", "$defs": definitions}).schema)) < 30_000


def test_identifiers_are_valid_and_unique():
    identifiers = []
    for name in ("a.b", "a-b", "a_b", "", "9", "é", "x" * 100, "x" * 101):
        identifiers.append(build_identifier(name, 48, identifiers))
    assert len(set(identifiers)) == 8
    assert all(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,47}", identifier) for identifier in identifiers)
