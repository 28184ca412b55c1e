"""Read a component's settings from the environment, and report unknown variables."""

import difflib
import logging
import os
import re
from collections.abc import Collection, Iterable
from typing import Annotated, Self, TypeVar

from pydantic import BeforeValidator, Field, ValidationError
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict, SettingsError

from fireyard.model.fields import describe_invalid

log = logging.getLogger(__name__)

PREFIX = "FIREYARD_"

# Clients, image builds and the test suite read these directly.
_OTHER_VARIABLES = {
    f"{PREFIX}{name}"
    for name in (
        *("URL", "API_KEY", "DATA_DIR", "LOGIN_DIR"),
        *("REGISTRY_PASSWORD", "ENV_FILE", "CACHE_DIR"),
    )
}
_TEST_PREFIX = f"{PREFIX}TEST_"
# What Kubernetes appends to the name of each Service in a pod's namespace.
_SERVICE_SUFFIX = r"_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT(_\d+_(TCP|UDP|SCTP)(_\w+)?)?)"


def _split(value: object) -> object:
    return re.findall(r"[^\s,]+", value) if isinstance(value, str) else value


Item = TypeVar("Item")
Listed = Annotated[list[Item], NoDecode, BeforeValidator(_split)]
"""In the environment, commas or spaces separate the items."""


class Settings(BaseSettings):
    """A component's settings. Each is read from the environment as FIREYARD_<NAME>."""

    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True, frozen=True)

    @classmethod
    def variables(cls) -> set[str]:
        """Return the names of the environment variables that these settings come from."""
        return {f"{PREFIX}{name}".upper() for name in cls.model_fields}

    @classmethod
    def load(cls) -> Self:
        """Read the settings, or exit with a message that names each invalid variable."""
        try:
            return cls()
        except ValidationError as error:
            findings = [
                describe_invalid(
                    tuple(f"{PREFIX}{name}".upper() for name in finding["loc"][:1]), finding["msg"]
                )[1]
                for finding in error.errors()
            ]
            raise SystemExit("\n".join(findings)) from None
        except SettingsError as error:
            (name,) = re.findall(r'field "(\w+)"', str(error))
            variable = f"{PREFIX}{name}".upper()
            raise SystemExit(f"{variable}: the value is not JSON: {error.__cause__}.") from None

    @classmethod
    def load_for_program(cls) -> Self:
        """Read all of a component's settings, and log a warning for each unknown variable.

        An unknown variable does not stop the component, because a stack that is rolled back to an
        older image still sets the newer release's variables.
        """
        if not ProcessSettings.load().variables_were_checked:
            known = cls.variables() | ProcessSettings.variables()
            for name in find_unknown_variables(known):
                log.warning("%s", describe_unknown_variable(name, known, "this program"))
        return cls.load()


class ProcessSettings(Settings):
    """The settings that every component has, in addition to its own."""

    metrics_port: Annotated[int, Field(ge=1, le=65535)] | None = None
    metrics_address: str = "127.0.0.1"
    variables_were_checked: bool = False
    """Set by `fireyard up`, which checks the environment that all its components inherit."""


def find_unknown_variables(known: Collection[str]) -> list[str]:
    """Return the FIREYARD_* variables that are set, but that nothing is known to read."""
    names = {name.upper() for name, value in os.environ.items() if value}
    return sorted(
        name
        for name in names - {*known, *_OTHER_VARIABLES, *_injected_by_kubernetes(names)}
        if name.startswith(PREFIX) and not name.startswith(_TEST_PREFIX)
    )


def describe_unknown_variable(name: str, known: Iterable[str], reader: str) -> str:
    """Say that `reader` has no such setting, and suggest the nearest valid name."""
    # The shared prefix would make every name look similar.
    candidates = sorted(other.removeprefix(PREFIX) for other in {*known, *_OTHER_VARIABLES})
    wanted = name.removeprefix(PREFIX)
    nearest = difflib.get_close_matches(wanted, [c for c in candidates if c != wanted], n=1)
    advice = f"Did you mean {PREFIX}{nearest[0]}?" if nearest else "See docs/reference/settings.md."
    return f"{name} is not a setting of {reader}. {advice}"


def _injected_by_kubernetes(names: Collection[str]) -> set[str]:
    """Return the variables that describe a Service, such as FIREYARD_API_SERVICE_HOST."""
    services = {n.removesuffix("_SERVICE_HOST") for n in names if n.endswith("_SERVICE_HOST")}
    return {
        name
        for name in names
        for service in services
        if re.fullmatch(re.escape(service) + _SERVICE_SUFFIX, name)
    }
