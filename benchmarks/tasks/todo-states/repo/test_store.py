from todo.store import Todo, load, save


def test_round_trip(tmp_path):
    save(tmp_path / "todos.json", [Todo("a")])
    assert load(tmp_path / "todos.json") == [Todo("a")]
