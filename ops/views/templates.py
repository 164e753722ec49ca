"""The Jinja environment that the HTML report and the dashboard share. Its templates are in `html/`."""

from pathlib import Path

import jinja2
from markupsafe import Markup

from shipfold.ops.views.file_diffs import parse_file_diffs
from shipfold.projections.markup import strip_control_characters

SHARED_TEMPLATE_DIRECTORY = Path(__file__).with_name("html")


def create_environment(*additional_directories: Path) -> jinja2.Environment:
    """Return an environment that escapes HTML, strips control characters and rejects undefined variables."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([*additional_directories, SHARED_TEMPLATE_DIRECTORY]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_sanitize_output,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["parse_file_diffs"] = parse_file_diffs
    return environment


def _sanitize_output(value: object) -> object:
    """Strip control characters from `value` if it is plain text."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return strip_control_characters(value)
    return value
