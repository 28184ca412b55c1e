"""Inspect's sandbox type `fireyard`. Inspect finds this module through an entry point."""

import math
import re
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal, overload

import yaml
from inspect_ai.event import ScoreEvent
from inspect_ai.log import transcript
from inspect_ai.scorer import value_to_float
from inspect_ai.util import (
    ComposeConfig,
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxUserUnsupportedError,
    is_dockerfile,
    sandboxenv,
)
from pydantic import BaseModel, ConfigDict, Field

from fireyard.client.network import Network
from fireyard.client.platform import AsyncClient
from fireyard.client.sandbox import AsyncSandbox
from fireyard.client.templates import BuildOptions
from fireyard.integrations import provisioning
from fireyard.integrations.targets import (
    Container,
    Execution,
    Machine,
    Target,
    start_compose_project,
)
from fireyard.model.errors import Code, FireyardError, InvalidRequestError
from fireyard.model.network import SetNetwork
from fireyard.model.sandboxes import DEFAULT_TEMPLATE

_MADE_BY_INSPECT = {"made-by": "inspect"}
_COMPOSE_FILES = ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml"]
# These change with every run, and would make every build miss the cache.
_NOT_STAGED = (".git", ".venv", "__pycache__", "*.eval")
_DEFAULT = "default"
_NOT_FOUND, _NOT_RUNNABLE = 127, 126


class FireyardConfig(BaseModel):
    """A sandbox's settings. In a Compose file, they go under the top-level key `x-fireyard`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    template: str | None = Field(
        default=None, description="For a Compose file, a template with Docker."
    )
    vcpus: int | None = None
    memory_mib: int | None = None
    disk_mib: int | None = None
    network: SetNetwork | None = Field(
        default=None,
        description="The default is the internet for a Compose file, and otherwise none.",
    )
    lifetime: int = Field(
        default=provisioning.DEFAULT_LIFETIME_SECONDS,
        ge=10,
        description="Seconds for which a sandbox outlives a run that is killed.",
    )
    prestart: bool | None = Field(
        default=None,
        description="Start a Compose project once, with no network, and restore it for each "
        "sample. The default is true if the sandbox or all its services have no network.",
    )
    history: bool = Field(
        default=False,
        description="Save a step after each command, and keep the steps of samples that fail.",
    )

    def __hash__(self) -> int:
        return hash(self.model_dump_json())


@sandboxenv(name="fireyard")
class FireyardSandboxEnvironment(SandboxEnvironment):
    """One sample's microVM, or one Compose service in that microVM."""

    def __init__(self, target: Target, lease: AsyncExitStack) -> None:
        super().__init__()
        self._target = target
        self._lease = lease

    @classmethod
    def config_files(cls) -> list[str]:
        """Return the files beside a task that configure its sandbox, in order of preference."""
        return [*_COMPOSE_FILES, "Dockerfile"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        """Read the settings that a log has recorded."""
        return FireyardConfig(**config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        """Start a sandbox, and return its environments with the default first."""
        client, label = AsyncClient(), f"inspect-{task_name}"
        network: Network = {"mode": "none"}
        compose, env = None, {}
        if isinstance(config, str) and is_dockerfile(config):
            settings, building = FireyardConfig(), await provisioning.widest_network(client)
            template = await provisioning.build_template(
                client, label, dockerfile=Path(config).resolve(), network=building, start=""
            )
        elif config is None or isinstance(config, FireyardConfig):
            settings = config or FireyardConfig()
            template = settings.template or DEFAULT_TEMPLATE
        else:
            compose = _ComposeProject(config, metadata)
            settings, env = compose.settings, compose.variables
            network = await provisioning.widest_network(client)
            template = await compose.build(client, label, network)
        async with AsyncExitStack() as stack:
            lease = provisioning.leased_sandbox(
                client,
                template,
                **settings.model_dump(include={"vcpus", "memory_mib", "disk_mib", "lifetime"}),
                history=settings.history,
                network=settings.network.policy if settings.network else network,
                env=env,
                metadata=_MADE_BY_INSPECT | {"inspect-task": task_name},
            )
            box = await stack.enter_async_context(lease)
            targets = await compose.start(box) if compose else {_DEFAULT: Machine(box)}
            kept = stack.pop_all()
        return {name: cls(target, kept) for name, target in targets.items()}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        """Delete the sample's sandbox, which all its environments share."""
        first = next(iter(environments.values())).as_type(cls)
        await first._lease.aclose()
        if (box := first._target.box).info.history:
            await provisioning.keep_history_if_failed(box, _final_scores())

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:  # noqa: A002 - Inspect names the argument
        """Delete one sandbox, or every sandbox that Inspect has made in the project."""
        client = AsyncClient()
        async for info in client.list_sandboxes(metadata=_MADE_BY_INSPECT):
            if id in (None, info.id):
                await (await AsyncSandbox.connect(info.id, client=client)).delete()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,  # noqa: A002 - Inspect names the argument
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        """Run a program. A command that times out is killed, and is never run a second time."""
        stdin = input.encode() if isinstance(input, str) else input
        most = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        try:
            result = await self._target.run(
                Execution(cmd, cwd, env or {}, user, timeout or None, stdin, most)
            )
        except InvalidRequestError as error:
            return _result_of_failed_start(error)
        if result.reason == "timed_out":
            raise TimeoutError(f"The command did not end within {timeout} seconds.")
        if result.cut_bytes:
            limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR
            raise OutputLimitExceededError(limit, result.stdout + result.stderr)
        is_docker_error = result.exit_code == _NOT_RUNNABLE and result.stdout.startswith("OCI ")
        if is_docker_error and "permission denied" in result.stdout:
            raise PermissionError(result.stdout)
        return ExecResult(not result.exit_code, result.exit_code, result.stdout, result.stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        """Create or overwrite a file, and create its parent directories."""
        data = contents.encode() if isinstance(contents, str) else contents
        with _unknown_user_as_unsupported():
            await self._target.write(file, data, user)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        """Return a file's content."""
        most = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE
        with _unknown_user_as_unsupported():
            content = await self._target.read(file, most + 1, user)
        if len(content) > most:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return content.decode() if text else content

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        """Return the command with which a person can open a shell."""
        target, as_user = self._target, f" --user {user}" if user else ""
        command = f"fireyard sandbox shell {target.box.id}{as_user}"
        if isinstance(target, Container):
            inside = f"docker exec -it{as_user} {target.name} sh"
            command = f"fireyard sandbox exec {target.box.id} --tty -- {inside}"
        return SandboxConnection(type="fireyard", command=command)


class _ComposeProject:
    """A task's Compose file, as it applies to one sample."""

    def __init__(self, config: SandboxEnvironmentConfigType, metadata: dict[str, str]) -> None:
        self._files: dict[str, str | None]
        if isinstance(config, ComposeConfig):
            text = config.model_dump_json(by_alias=True, exclude_none=True)
            self._folder, self._files = Path.cwd(), {".inspect-compose.yaml": text}
            source = text.encode()
        else:
            path = Path(str(config))
            self._folder, self._files, source = path.parent, {path.name: None}, path.read_bytes()
        document = yaml.safe_load(source)
        self._services: dict[str, dict[str, Any]] = document.get("services", {})
        self.settings = FireyardConfig(**document.get("x-fireyard", {}))
        offered = {
            f"SAMPLE_METADATA_{key.replace(' ', '_').upper()}": str(value)
            for key, value in metadata.items()
        }
        used = set(re.findall(r"SAMPLE_METADATA_\w+", yaml.safe_dump(document, width=math.inf)))
        self.variables = {name: value for name, value in offered.items() if name in used}

    async def build(self, client: AsyncClient, label: str, network: Network) -> str:
        """Build the project's template. Samples with the same variables share the template."""
        settings = self.settings
        options: BuildOptions = {
            "parent": settings.template,
            "vcpus": settings.vcpus,
            "memory_mib": settings.memory_mib,
            "disk_mib": settings.disk_mib,
            "network": network,
            # A step would expand a `$`. The sample's sandbox gets every variable.
            "steps": [{"env": {k: v for k, v in self.variables.items() if "$" not in v}}],
        }
        is_offline = (settings.network and settings.network.policy.mode == "none") or all(
            service.get("network_mode") == "none" for service in self._services.values()
        )
        if not (is_offline if settings.prestart is None else settings.prestart):
            options["start"] = ""
        return await provisioning.build_compose_template(
            client, label, self._folder, self._files, _NOT_STAGED, **options
        )

    async def start(self, box: AsyncSandbox) -> dict[str, Target]:
        """Return the running services, with the default service first."""
        marked = (name for name, service in self._services.items() if service.get("x-default"))
        default, containers = next(marked, _DEFAULT), await start_compose_project(box)
        if default not in containers:
            raise ValueError("Name one Compose service `default`, or give it `x-default: true`.")
        return {default: containers[default], **containers}


@contextmanager
def _unknown_user_as_unsupported() -> Iterator[None]:
    try:
        yield
    except FireyardError as error:
        if error.code == Code.USER_NOT_FOUND:
            raise SandboxUserUnsupportedError(error.detail) from error
        raise


def _result_of_failed_start(error: InvalidRequestError) -> ExecResult[str]:
    """Report a command that did not start as Inspect's contract asks."""
    if error.code == Code.PROGRAM_NOT_RUNNABLE:
        raise PermissionError(error.detail) from error
    if error.code not in (Code.PROGRAM_NOT_FOUND, Code.USER_NOT_FOUND, Code.INVALID_PATH):
        raise error
    exit_code = _NOT_FOUND if error.code == Code.PROGRAM_NOT_FOUND else _NOT_RUNNABLE
    return ExecResult(False, exit_code, "", error.detail)


def _final_scores() -> list[float]:
    """Return the current sample's scores as numbers. A sample that raised an error has none."""
    to_float, scores = value_to_float(), list[float]()
    for event in transcript().events:
        if isinstance(event, ScoreEvent) and not event.intermediate:
            value = event.score.value
            parts = value.values() if isinstance(value, dict) else [value]
            scores += [to_float(part or 0) for part in parts]
    return scores
