"""What an API key has done, and what of that is still in effect."""

from datetime import datetime

from pydantic import Field

from fireyard.model.fields import Model, Request, Time
from fireyard.model.tenancy import ApiKey


class TracedKey(ApiKey):
    """An API key's record, and how far back its activity is known."""

    unrecorded_before: datetime | None = Field(
        description="What the key did before this time is not on record, because the records have "
        "expired or an earlier release kept none. Null if the key's whole life is on record."
    )


class KeyRequests(Model):
    """The requests that one API key made to one route, about one sandbox."""

    key_id: str = Field(description="The key that was asked about, or a key that it created.")
    action: str = Field(description="The route's name, such as `run_command`.")
    sandbox: str | None = Field(description="Null if the requests concerned no sandbox.")
    requests: int
    failures: int = Field(description="How many of the requests got an error.")
    first_at: datetime = Field(
        description="Requests are counted by the hour, so this may be up to an hour before `since`."
    )
    last_at: datetime


class KeyEffect(Model):
    """Something that an API key did, and that outlasts the key's revocation."""

    kind: str = Field(
        description="`key`, `credential`, `port`, `port_token`, `network`, `credentials`, "
        "`idle`, `expires_at`, `checkpoint_every`, `env`, `network_default`, `network_ceiling`, "
        "`inherited_network`, `sandbox` or `template`."
    )
    subject: str = Field(
        description="The id of the key, credential or sandbox, or the name of the organisation "
        "or template."
    )
    port: int | None = None
    organisation: str
    key_id: str = Field(description="The key that was asked about, or a key that it created.")
    at: datetime
    detail: str = Field(description="What is in effect.")
    remedy: str | None = Field(
        description="What undoing the effect does. Null if a person has to decide."
    )


class UndoKey(Request):
    """A request to revoke an API key, and to undo what it has done."""

    since: Time = Field(description="Nothing that the key did before this time is undone.")


class UndoneEffect(KeyEffect):
    """An effect of an API key, after an attempt to undo it."""

    outcome: str = Field(description="`undone`, `left` (a person has to decide) or `failed`.")
    error: str | None = Field(None, description="Why the attempt failed.")
