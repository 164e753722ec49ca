"""Templates and expressions read declared names, and never a Python attribute."""

from typing import get_args

import msgspec
import pytest

from shipfold.events.errors import HaltError
from shipfold.events.results import TaskResult
from shipfold.events.value_objects import Item
from shipfold.projections.scheduler.expressions import evaluate_collection, evaluate_expression, render_template
from shipfold.projections.scheduler.template_context.conversion import TEMPLATE_TYPES
from shipfold.projections.scheduler.template_context.schema import TemplateType
from tests.support.decider import DeciderHarness, make_item


class RenamedItem(msgspec.Struct):
    heading: str


@pytest.fixture
def run():
    return DeciderHarness("slices", make_item("a"), make_item("b")).run_until().run


@pytest.mark.parametrize(
    "source",
    [
        "{{ value.NAME }}",
        "{{ value['NAME'] }}",
        "{{ value | attr('NAME') }}",
        "{{ [value] | map(attribute='NAME') | first }}",
        "{{ '{0.NAME}'.format(value) }}",
        "{{ ([value] | batches(1))[0][0].NAME }}",
    ],
)
def test_template_reads_declared_name_after_attribute_rename(run, monkeypatch, source):
    template_type = TemplateType(RenamedItem, "Item", {"title": lambda value: value.heading})
    monkeypatch.setitem(TEMPLATE_TYPES, RenamedItem, template_type)
    value = RenamedItem("Add a")
    assert render_template(run, "deliver", (), source.replace("NAME", "title"), value=value) == "Add a"
    assert render_template(run, "deliver", (), source.replace("NAME", "heading"), value=value) == ""
    assert render_template(run, "deliver", (), "{{ value }}", value=value) == "Item(title='Add a')"


def test_stale_getter_halts_instead_of_rendering_empty_text(run, monkeypatch):
    template_type = TemplateType(RenamedItem, "Item", {"title": lambda value: value.title})
    monkeypatch.setitem(TEMPLATE_TYPES, RenamedItem, template_type)
    with pytest.raises(HaltError, match=r"getter for Item\.title"):
        render_template(run, "deliver", (), "{{ value.title }}", value=RenamedItem("Add a"))


def test_undeclared_struct_is_rejected(run):
    with pytest.raises(HaltError, match="RenamedItem has no TemplateType"):
        evaluate_expression(run, "deliver", (), "values[0].heading", values=[RenamedItem("Add a")])


def test_every_result_type_is_declared():
    assert set(get_args(TaskResult)) <= TEMPLATE_TYPES.keys()


@pytest.mark.parametrize(
    "source",
    [
        "plan.items",
        "plan.items | selectattr('id')",
        "(plan.items + plan.items) | unique",
        "plan.items | select('in', plan.items)",
        "{'a': plan.items[0], 'b': plan.items[1]}.values()",
    ],
)
def test_expression_returns_unwrapped_values(run, source):
    values = evaluate_collection(run, "deliver", (), source)
    assert [type(value) for value in values] == [Item, Item]
    assert [value.id for value in values] == ["a", "b"]
