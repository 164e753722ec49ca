import json
from dataclasses import asdict, dataclass


@dataclass
class Todo:
    title: str
    done: bool = False


def save(path, todos):
    path.write_text(json.dumps({"todos": [asdict(todo) for todo in todos]}))


def load(path):
    saved = json.loads(path.read_text())
    if isinstance(
        saved, list
    ):  # the first release kept only titles, with "x " before finished ones
        return [Todo(line.removeprefix("x "), line.startswith("x ")) for line in saved]
    return [Todo(**fields) for fields in saved["todos"]]
