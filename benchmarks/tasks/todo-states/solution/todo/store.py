import json
from dataclasses import asdict, dataclass


@dataclass
class Todo:
    title: str
    state: str = "open"

    def __post_init__(self):
        if self.state not in ("open", "doing", "done"):
            raise ValueError(f"no such state: {self.state!r}")


def save(path, todos):
    path.write_text(json.dumps({"todos": [asdict(todo) for todo in todos]}))


def load(path):
    saved = json.loads(path.read_text())
    if isinstance(
        saved, list
    ):  # the first release kept only titles, with "x " before finished ones
        return [_todo(line.removeprefix("x "), line.startswith("x ")) for line in saved]
    return [_todo(**fields) for fields in saved["todos"]]


def _todo(title, done=False, state=None):
    return Todo(title, state or ("done" if done else "open"))
