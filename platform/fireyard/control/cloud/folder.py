"""The workers of a one-machine platform, as one group of hosts."""

from pathlib import Path

from fireyard.control.cloud.provider import CloudError, Group, GroupSettings, Instance
from fireyard.model.local_hosts import MAX_WORKERS, LocalHost, read_hosts, worker_name
from fireyard.system.files import write_atomically


class FolderCloud:
    """The `Cloud` for one machine. Each host is a file in a folder that `fireyard up` watches."""

    def __init__(self, settings: GroupSettings) -> None:
        self._settings = settings
        self._folder = Path(settings.scaling_group)

    async def list_groups(self) -> list[Group]:
        """Return the one group, with an instance for each file."""
        instances = [
            Instance(
                id=host.id,
                group=self._settings.name,
                host=worker_name(host.number),
                launched_at=host.launched_at,
                is_outdated=False,
                is_terminating=host.is_terminating,
            )
            for host in self._read()
        ]
        leaving = sum(instance.is_terminating for instance in instances)
        desired, size_limit = len(instances) - leaving, MAX_WORKERS - leaving
        return [Group(self._settings, "", desired, size_limit, instances)]

    async def find_terminated(self, instance_ids: list[str]) -> set[str]:
        """Return the instances whose files are gone."""
        return set(instance_ids) - {host.id for host in self._read()}

    async def resize(self, group: Group, desired: int) -> None:
        """Add host files. Numbers are used in rotation, so that a name is not reused at once."""
        hosts = self._read()
        taken = {host.number for host in hosts}
        free = [number for number in range(1, MAX_WORKERS + 1) if number not in taken]
        free.sort(key=lambda number: number < max(taken, default=0))
        lacking = desired - sum(not host.is_terminating for host in hosts)
        for number in free[: max(lacking, 0)]:
            self._write(LocalHost.new(number))

    async def terminate(self, group: Group, instance: Instance) -> None:
        """Mark the host's file, so that its worker is stopped."""
        for host in self._read():
            if host.id == instance.id and not host.is_terminating:
                self._write(host.model_copy(update={"is_terminating": True}))

    async def extend_hook(self, group: Group, instance: Instance) -> None:
        """Do nothing: a local host has no lifecycle hook."""

    async def complete_hook(self, group: Group, instance: Instance) -> None:
        """Do nothing: a local host has no lifecycle hook."""

    def _read(self) -> list[LocalHost]:
        try:
            return read_hosts(self._folder)
        except (OSError, ValueError) as error:
            raise CloudError(f"Cannot read {self._folder}: {error}") from error

    def _write(self, host: LocalHost) -> None:
        try:
            write_atomically(host.file_in(self._folder), host.model_dump_json())
        except OSError as error:
            raise CloudError(f"Cannot write in {self._folder}: {error}") from error
