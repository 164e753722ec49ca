import json

import pytest
from todo.reminders import reminder
from todo.store import Todo, load, save


def test_states_are_kept(tmp_path):
    todos = [Todo("a"), Todo("b", "doing"), Todo("c", "done")]
    save(tmp_path / "f", todos)
    assert [todo.state for todo in load(tmp_path / "f")] == ["open", "doing", "done"]
    assert reminder(todos) == "Still to do: a, b"


@pytest.mark.parametrize(
    "saved", [["a", "x b"], {"todos": [{"title": "a"}, {"title": "b", "done": True}]}]
)
def test_old_files(tmp_path, saved):
    (tmp_path / "f").write_text(json.dumps(saved))
    assert load(tmp_path / "f") == [Todo("a", "open"), Todo("b", "done")]


def test_other_states():
    with pytest.raises(ValueError):
        Todo("a", "later")
