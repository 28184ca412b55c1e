"""Harbor's environment: `harbor run --env fireyard.integrations.harbor:FireyardEnvironment`."""

import json
import math
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any

from harbor.constants import MAIN_SERVICE_NAME
from harbor.environments import definition
from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import (
    EnvironmentCapabilities,
    EnvironmentResourceCapabilities,
)
from harbor.environments.docker import COMPOSE_BUILD_PATH, COMPOSE_PREBUILT_PATH
from harbor.environments.docker.compose_env import ComposeInfraEnvVars, legacy_log_mount_env_vars
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy
from harbor.models.trial.paths import EnvironmentPaths
from pydantic import Field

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
from fireyard.model import limits
from fireyard.model.builds import COMPOSE_FOLDER

_DEFAULT_MEMORY_MIB = 2048
_DOCKER_MEMORY_MIB = 512
_LEAST_DISK_MIB = 16_384  # A disk is sparse, and must also hold the task's image.
_IN_BASH = 'command -v bash >/dev/null && exec bash -c "$0"; exec /bin/sh -c "$0"'
_KEEP_ALIVE = ["sh", "-c", "sleep infinity"]


class FireyardOptions(EnvironmentOptions):
    """The options that `--ek NAME=VALUE` sets."""

    lifetime: int = Field(
        default=provisioning.DEFAULT_LIFETIME_SECONDS,
        ge=10,
        description="Seconds for which a sandbox outlives a run that is killed.",
    )
    prestart: bool | None = Field(
        default=None,
        description="Start a Compose project once, with no network, and restore it for each trial. "
        "The default is true for a task that has no network.",
    )
    history: bool = Field(
        default=False,
        description="Save a step after each command, and keep the steps of trials that fail.",
    )


class FireyardEnvironment(BaseEnvironment):
    """Runs each trial in its own microVM. A Compose task's containers share one microVM."""

    options_model = FireyardOptions
    options: FireyardOptions

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._client = AsyncClient()
        self._exit_stack = AsyncExitStack()
        self._targets: dict[str, Target] = {}
        self._default_cwd: str | None = None

    @staticmethod
    def type() -> str:
        """Return the environment's name in Harbor's logs."""
        return "fireyard"

    @classmethod
    def preflight(cls, kwargs: dict[str, Any] | None = None) -> None:
        """Raise before any trial starts if no platform is configured."""
        super().preflight(kwargs)
        AsyncClient()

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        """Return how a task's CPUs and memory apply: they are the size of its microVM."""
        return EnvironmentResourceCapabilities(
            cpu_limit=True, memory_limit=True, memory_request=True, fractional_cpus=True
        )

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        """What tasks may ask for."""
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv4_cidrs=True,
            dynamic_network_policy=True,
            docker_compose=True,
        )

    async def start(self, force_build: bool) -> None:
        """Build the task's template unless it is cached, and start a sandbox from the template."""
        template = await self._build(force_build)
        lease = provisioning.leased_sandbox(
            self._client,
            template,
            env=self._startup_env(),
            network=await self._network_for(self.network_policy),
            metadata={"made-by": "harbor", "harbor-session": self.session_id},
            lifetime=self.options.lifetime,
            history=self.options.history,
        )
        box = await self._exit_stack.enter_async_context(lease)
        if self._uses_compose:
            self._targets = dict(await start_compose_project(box))
        else:
            await self._start_entrypoint(box, template)
            self._targets = {MAIN_SERVICE_NAME: Machine(box)}
        await self.ensure_dirs([*_log_folders(), *self._mount_targets(writable_only=True)])
        await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        """Delete the sandbox. With `--no-delete`, first save it as a checkpoint."""
        box = self._target().box if self._targets else None
        async with self._exit_stack:
            if box and not delete:
                checkpoint = await box.checkpoint()
                self.logger.info("Run `fireyard sandbox create --checkpoint %s`.", checkpoint.id)
        self._targets = {}
        if box and self.options.history:
            await provisioning.keep_history_if_failed(box, self._read_rewards())

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        """Run shell text in the main service, with the task's defaults."""
        cwd = cwd or self.task_env_config.workdir or self._default_cwd
        env, user = self._merge_env(env), self._resolve_user(user)
        return await self._exec(self._target(), command, cwd, env, timeout_sec, user)

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        """Run shell text in any service. Only the main service has the task's defaults."""
        if self.is_main_service(service):
            return await self.exec(command, cwd, env, timeout_sec, user)
        return await self._exec(self._target(service), command, cwd, env, timeout_sec, user)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        """Copy a file into the main service."""
        await self._target().upload(str(source_path), target_path)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        """Copy a directory's contents into the main service."""
        await self._target().upload(f"{source_dir}/.", f"{target_dir}/")

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        """Copy a file out of the main service."""
        await self.service_download_file(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        """Copy a directory's contents out of the main service."""
        await self.service_download_dir(source_dir, target_dir)

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        """Copy a file out of any service."""
        await self._target(service).download(source_path, Path(target_path))

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        """Copy a directory's contents out of any service."""
        await self._target(service).download(f"{source_dir}/.", Path(target_dir))

    async def stop_service(self, service: str) -> None:
        """Stop one service of a Compose task."""
        if isinstance(target := self._target(service), Container):
            await target.stop()
        else:
            await super().stop_service(service)

    @property
    def _uses_compose(self) -> bool:
        has_file = (self.environment_dir / definition.COMPOSE_FILE_NAME).exists()
        return bool(has_file or self.extra_docker_compose_paths)

    def _read_rewards(self) -> list[float]:
        """Return the verifier's rewards, or none if the verifier has not written valid rewards."""
        paths = self.trial_paths
        with suppress(OSError, ValueError, TypeError, AttributeError):
            if paths.reward_json_path.exists():
                return list(map(float, json.loads(paths.reward_json_path.read_bytes()).values()))
            return [float(paths.reward_text_path.read_bytes())]
        return []

    def _validate_definition(self) -> None:
        definition.require_agent_environment_definition(
            self.environment_dir,
            docker_image=self.task_env_config.docker_image,
            extra_docker_compose_paths=self.extra_docker_compose_paths,
        )

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        await self._target().box.update(network=await self._network_for(network_policy))

    async def _network_for(self, policy: NetworkPolicy) -> Network:
        if policy.network_mode == NetworkMode.PUBLIC:
            return await provisioning.widest_network(self._client)
        if policy.network_mode == NetworkMode.ALLOWLIST and policy.allowed_hosts:
            return {"allow": policy.allowed_hosts}
        return {"mode": "none"}

    def _target(self, service: str | None = None) -> Target:
        if (name := service or MAIN_SERVICE_NAME) not in self._targets:
            raise RuntimeError(f"The environment has no running service named {name!r}.")
        return self._targets[name]

    async def _exec(
        self,
        target: Target,
        command: str,
        cwd: str | None,
        env: dict[str, str] | None,
        timeout: int | None,
        user: str | int | None,
    ) -> ExecResult:
        name = None if user is None else str(user)
        argv = ["/bin/sh", "-c", _IN_BASH, command]
        result = await target.run(Execution(argv, cwd, env or {}, name, timeout or None))
        if report := self._output_callback():
            await report(result.stdout, "stdout")
            await report(result.stderr, "stderr")
        if result.reason == "timed_out":
            raise RuntimeError(f"Command timed out after {timeout} seconds")
        return ExecResult(stdout=result.stdout, stderr=result.stderr, return_code=result.exit_code)

    async def _start_entrypoint(self, box: AsyncSandbox, template: str) -> None:
        """As under Docker, run the image's ENTRYPOINT with a command that only waits."""
        info = await self._client.templates.get(template)
        self._default_cwd = info.workdir or "/"
        if info.entrypoint:
            await box.start([*info.entrypoint, *_KEEP_ALIVE], cwd=self._default_cwd)

    async def _build(self, force_build: bool) -> str:
        image, folder = self.task_env_config.docker_image, self.environment_dir.resolve()
        if not definition.should_use_prebuilt_docker_image(
            folder, docker_image=image, force_build=force_build
        ):
            image = None
        memory_mib = self._effective_memory_mb or _DEFAULT_MEMORY_MIB
        memory_mib += _DOCKER_MEMORY_MIB if self._uses_compose else 0
        options: BuildOptions = {
            "vcpus": math.ceil(self._effective_cpus or 1),
            "memory_mib": max(memory_mib, limits.MIN_MEMORY_MIB),
            "disk_mib": max(self._effective_storage_mb or 0, _LEAST_DISK_MIB),
            "network": await provisioning.widest_network(self._client),
            "no_cache": force_build,
        }
        label = f"harbor-{self.environment_name}"
        if not self._uses_compose:
            options |= {"image": image} if image else {"context": folder}
            return await provisioning.build_template(self._client, label, **options | {"start": ""})
        prestarts = self.options.prestart
        if not (self._network_disabled if prestarts is None else prestarts):
            options["start"] = ""
        options["steps"] = [{"env": self._compose_variables(image)}]
        files = self._compose_files(image)
        return await provisioning.build_compose_template(
            self._client, label, folder, files, **options
        )

    def _compose_files(self, image: str | None) -> dict[str, str | None]:
        """Return the files that Harbor's own Docker environment would merge, in the same order."""
        main = COMPOSE_PREBUILT_PATH if image else COMPOSE_BUILD_PATH
        files: dict[str, str | None] = {".harbor-main.yaml": main.read_text()}
        if (self.environment_dir / definition.COMPOSE_FILE_NAME).exists():
            files[definition.COMPOSE_FILE_NAME] = None
        for number, path in enumerate(self.extra_docker_compose_paths):
            files[f".harbor-extra-{number}.yaml"] = path.read_text()
        # The variables have no values here, and so take the sandbox's. They may be secret.
        trial = {
            "environment": sorted(self._startup_env()),
            "volumes": [f"{folder}:{folder}" for folder in _log_folders()],
        }
        return files | {".harbor-trial.yaml": json.dumps({"services": {MAIN_SERVICE_NAME: trial}})}

    def _compose_variables(self, image: str | None) -> dict[str, str]:
        """Return what Compose files may refer to, apart from values that come from this machine."""
        memory_mib = self._effective_memory_mb
        harbors = ComposeInfraEnvVars(
            main_image_name="harbor-main",
            context_dir=COMPOSE_FOLDER,
            prebuilt_image_name=image,
            cpus=self._effective_cpus,
            memory=f"{memory_mib}M" if memory_mib else None,
        )
        mounts: Any = [{"type": "bind", "source": it, "target": it} for it in _log_folders()]
        literal = {k: v for k, v in self.task_env_config.env.items() if "$" not in v}
        logs: dict[str, str] = legacy_log_mount_env_vars(mounts, host_value="target")
        return {**literal, **logs, **harbors.to_env_dict()}


def _log_folders() -> list[str]:
    paths = EnvironmentPaths()
    return [str(paths.agent_dir), str(paths.verifier_dir), str(paths.artifacts_dir)]
