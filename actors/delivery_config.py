"""Host settings for the external effects of a run: publishing, deployment and notifications."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from shipfold.events.settings import PositiveFloat

PublishStep = Literal["merge", "squash", "push", "pr", "issues"]
StopState = Literal["waiting", "halted", "delivered", "unverified"]
HttpUrl = Annotated[str, Meta(pattern=r"^(https?://\S+)?\Z")]


class PublishSettings(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The `ship` table: what to do with the branch after delivery."""

    steps: tuple[PublishStep, ...] = field(default=(), name="ways")
    target_branch: str = field(default="", name="into")  # Defaults to the base branch of the run.
    remote: str = "origin"
    forge: Literal["", "github", "gitlab"] = ""  # By default, inferred from the host name of the remote.
    draft: bool = False


class DeployTarget(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The `deploy.preview` or `deploy.production` table."""

    command: str = ""
    url: HttpUrl = ""  # Defaults to the last URL that `command` prints.
    # Exits with 0 if $SHIPFOLD_COMMIT is deployed, and with 1 if it is not.
    status_command: str = field(default="", name="deployed")
    env: tuple[str, ...] = ()  # The names of the variables that contain credentials.
    read_paths: tuple[str, ...] = field(default=(), name="read")
    write_paths: tuple[str, ...] = field(default=(), name="write")
    timeout_seconds: PositiveFloat = field(default=1800.0, name="seconds")
    url_timeout_seconds: PositiveFloat = field(default=60.0, name="url_seconds")


class DeploySettings(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The `deploy` table."""

    preview: DeployTarget = DeployTarget()
    production: DeployTarget = DeployTarget()


class NotificationSettings(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The `notify` table."""

    command: str = ""
    webhook: HttpUrl = ""
    triggers: tuple[StopState | Literal["progress"], ...] = field(
        default=("progress", "waiting", "halted", "delivered", "unverified"), name="on"
    )
