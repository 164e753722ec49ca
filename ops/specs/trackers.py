"""Loads specs whose sources include GitHub or GitLab issues."""

import re
from collections.abc import Sequence
from pathlib import Path

import msgspec

from shipfold.actors.delivery.forge import ForgeClient, create_forge_client
from shipfold.actors.host_config import HostSettings
from shipfold.events.errors import InvalidInputError, ShipfoldError
from shipfold.events.value_objects import Spec
from shipfold.ops.settings import config
from shipfold.ops.specs.sources import load_spec
from shipfold.ops.text_files import decode_text

_ISSUE_URL = re.compile(
    r"https?://(?P<project>[^\s?#]+?)(?P<gitlab>/-)?/(?:issues|work_items)/(?P<number>\d+)/?([?#].*)?"
)
_ISSUE_NUMBER = re.compile(r"#(\d+)")


async def load_spec_with_issues(
    sources: Sequence[str], messages: Sequence[str], repo: str = ".", attached_paths: Sequence[str] = ()
) -> Spec:
    """Fetch the issues among `sources`, then call `load_spec`. "#12" refers to the remote project of `repo`."""
    issue_texts = {}
    for source in sources:
        if _ISSUE_URL.fullmatch(source) or _ISSUE_NUMBER.fullmatch(source):
            issue_texts[source] = await _fetch_issue_text(source, Path(repo))
    return load_spec(sources, messages, issue_texts, attached_paths)


async def _fetch_issue_text(source: str, repo: Path) -> str:
    """Return the issue's title and body as Markdown. Raises InvalidInputError if it cannot be fetched."""
    try:
        if url_match := _ISSUE_URL.fullmatch(source):
            client = ForgeClient("glab" if url_match["gitlab"] else "gh", url_match["project"], Path())
            issue_number = url_match["number"]
        else:
            publish_settings = config.convert_layer(config.load_user_layer(), HostSettings).ship
            client = await create_forge_client(repo, publish_settings.remote, publish_settings.forge)
            issue_number = source.removeprefix("#")
        title, body = await client.get_issue(issue_number)
    except (ShipfoldError, OSError, msgspec.DecodeError) as error:
        raise InvalidInputError(f"cannot read the issue {source}: {error}") from error
    return decode_text(f"# {title}\n\n{body}\n".encode(), source)
