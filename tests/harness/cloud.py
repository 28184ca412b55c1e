"""A real control process and real workers, whose instances are in a mock of Auto Scaling."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

from fireyard.model.local_hosts import LocalHost, read_hosts
from fireyard.system.files import write_atomically
from harness.autoscaling import mock_aws
from harness.platform import SHORT_LIMITS, Platform


class Cloud:
    """It has the platform's watchdog run a worker for each instance, and end it with that."""

    def __init__(self, aws, folder, **settings):
        self.aws = aws
        self.main = aws.create_group("main", min_size=2, max_size=3, host_mib=2048, spot=True)
        self.other = aws.create_group("other", min_size=0, max_size=1, host_mib=2048)
        self.boots = True
        self.numbers = {}
        self._next_number = count(1)
        self.platform = Platform(
            folder,
            host_groups=json.dumps([self.main.model_dump(), self.other.model_dump()]),
            pools="{}",
            host_memory_mib=2048,
            host_silence_seconds=4,
            host_lost_seconds=5,
            host_boot_seconds=1,
            spare_capacity_percent=0,
            scale_in_after_seconds=1,
            fleet_seconds=0.5,
            **SHORT_LIMITS,
            **settings,
        )
        own = {k: v for k, v in self.platform.env.items() if not k.startswith("AWS_")}
        self.platform.env = own | aws.environment
        for instance in aws.instances(self.main):
            self.name(instance)

    def instance_of(self, host):
        return next(key for key, number in self.numbers.items() if host == f"worker-{number}")

    def serving(self):
        return {host.name for host in self.platform.client.list_hosts() if host.takes_sandboxes}

    def run(self, is_over):
        folder = self.platform.data_dir / "hosts"
        while not is_over.wait(0.2):
            alive = self.aws.instances(self.main) + self.aws.instances(self.other)
            for instance in alive:
                if instance not in self.numbers and self.boots:
                    host = LocalHost.new(self.name(instance))
                    write_atomically(host.file_in(folder), host.model_dump_json())
            for host in read_hosts(folder):
                if host.number not in map(self.numbers.get, alive) and not host.is_terminating:
                    ending = host.model_copy(update={"is_terminating": True})
                    write_atomically(host.file_in(folder), ending.model_dump_json())

    def name(self, instance):
        """One that is named before `run` sees it never boots."""
        number = self.numbers[instance] = next(self._next_number)
        self.aws.name_host(instance, f"worker-{number}")
        return number


@contextmanager
def platform_on_mock_aws(tmp_path_factory, **settings):
    with mock_aws(tmp_path_factory.mktemp("aws")) as aws:
        cloud = Cloud(aws, tmp_path_factory.mktemp("on-aws"), **settings)
        is_over = threading.Event()
        with cloud.platform.cleaned_up(), ThreadPoolExecutor() as threads:
            cloud.platform.up_with_workers(2)
            running = threads.submit(cloud.run, is_over)
            try:
                yield cloud
            finally:
                is_over.set()
            running.result()
    cloud.platform.assert_clean_logs("control")
