"""A real platform, started and observed from outside as a user would."""

import os
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import psutil

from fireyard import Client, Sandbox
from fireyard.local.layout import DataDir
from fireyard.model.local_hosts import MAX_WORKERS
from fireyard.system.files import discard_folder, remove_tree
from harness.waiting import PATIENCE_SECONDS, eventually

REPOSITORY = Path(__file__).parents[2]
VMM = os.environ.get("FIREYARD_TEST_VMM", "qemu")
FIREYARD = [sys.executable, "-m", "fireyard"]
SHORT_LIMITS = {
    "stream_heartbeat_seconds": 1,
    "heartbeat_seconds": 0.5,
    "controller_seconds": 0.5,
    "worker_outage_seconds": 15,
    "guest_silence_seconds": 30,
}
if "FIREYARD_TEST_PATIENCE" in os.environ:  # A slow machine has set limits of its own.
    SHORT_LIMITS.clear()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def free_metrics_ports():
    """The first of enough in a row, below those that the kernel hands out."""
    count = 2 * MAX_WORKERS + 1
    for first in range(20_000 + free_port() % 200 * count, 32_000, count):
        with suppress(OSError), ExitStack() as held:
            for port in range(first, first + count):
                held.enter_context(socket.create_server(("127.0.0.1", port)))
            return first
    raise AssertionError("there are no free ports")


class Platform:
    def __init__(self, data_dir, program=FIREYARD, **settings):
        self.data_dir = data_dir
        self.name = DataDir(data_dir).name
        self.psql = ["psql", "-h", f"/run/{self.name}", "-U", "postgres", "-AtX"]
        self.program = program
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.env = os.environ | {"FIREYARD_DATA_DIR": str(data_dir)}
        self.env |= {f"FIREYARD_{name.upper()}": str(value) for name, value in settings.items()}

    def cli(self, *arguments, check=True, env=None, **options):
        options = {"text": True, "cwd": "/"} | options
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        done = subprocess.run(
            [*self.program, *map(str, arguments)],
            env=self.env | (env or {}),
            capture_output=True,
            **options,
        )
        assert done.returncode == 0 or not check, done.stderr
        return done

    def up(self, *options, vmm=VMM):
        done = self.cli("up", "--detach", "--port", self.port, "--vmm", vmm, *options)
        exported = dict(word.split("=") for word in shlex.split(self.cli("env").stdout)[1::2])
        self.api_key = exported["FIREYARD_API_KEY"]
        self.client = Client(self.url, self.api_key, retry_seconds=PATIENCE_SECONDS)
        return done

    def up_with_workers(self, count):
        """Also waits for every host to report its boot snapshot.

        Placement prefers hosts that have reported the snapshot. Until all have, sandboxes that are
        created in a row may land on different hosts.
        """
        self.up("--workers", count)
        eventually(lambda: all(it.usage and it.usage.bases for it in self.client.list_hosts()))

    @contextmanager
    def cleaned_up(self):
        try:
            yield self
        finally:
            self.cli("down", "--discard")
            (self.data_dir / "volume.btrfs").unlink(missing_ok=True)

    def create(self, **options):
        return Sandbox.create(client=self.client, **options)

    def http(self, api_key=None):
        headers = {"Authorization": f"Bearer {api_key or self.api_key}"}
        return httpx.Client(
            base_url=self.url,
            headers=headers,
            timeout=PATIENCE_SECONDS,
            limits=httpx.Limits(max_connections=None),
            trust_env=False,
        )

    def sql(self, query):
        return subprocess.check_output([*self.psql, "-c", query], text=True).strip()

    def packs_of(self, object_id):
        """The keys of a stored object's manifest and packs, which may be shared with others."""
        query = "SELECT key FROM stored_objects JOIN packs ON packs.id = ANY (packs)"
        return set(self.sql(f"{query} WHERE stored_objects.id = '{object_id}'").split())

    def last_save_of(self, box):
        return self.sql(f"SELECT snapshot_id FROM sandboxes WHERE id = '{box.id}'")

    def new_tenant(self, name, **quota):
        """A client for a new organisation, with its key as the attribute `key`."""
        self.client.create_organisation(name, **quota)
        key = self.client.create_key("admin", role="admin", organisation=name).key
        client = Client(self.url, key, retry_seconds=PATIENCE_SECONDS)
        client.key = key
        return client

    def delete(self, sandbox_id):
        Sandbox.connect(sandbox_id, client=self.client).delete()

    def forget_local_snapshots(self):
        """From now on a snapshot can only come from the object store."""
        for folder in self.data_dir.glob("volume/*/snapshots/*/" + "?" * 20):
            with suppress(FileNotFoundError):  # Its worker has just removed it.
                remove_tree(discard_folder(folder))

    @contextmanager
    def full(self, *hosts):
        """For the block, control believes that these hosts have no room."""
        change = (
            "UPDATE hosts SET max_sandboxes = {} WHERE name = ANY ('{{" + ",".join(hosts) + "}}')"
        )
        self.sql(change.format(0))
        try:
            yield
        finally:
            self.sql(change.format(1000))

    def assert_clean_logs(self, *services):
        for service in services:
            log = (self.data_dir / "logs" / f"{service}.log").read_text()
            assert "Traceback" not in log, log

    def process(self, service):
        """It waits for one that was killed to be started again."""

        def alive():
            with suppress(psutil.NoSuchProcess, FileNotFoundError, ValueError):
                found = psutil.Process(int((self.data_dir / "run" / f"{service}.pid").read_text()))
                return is_alive(found) and found

        return eventually(alive)

    def kill(self, service, how=signal.SIGKILL):
        """Kill one program. The platform's watchdog starts it again."""
        process = self.process(service)
        process.send_signal(how)
        eventually(lambda: not is_alive(process))

    @contextmanager
    def without(self, *services):
        """Kill programs, and keep them down for the block."""
        watchdog = self.process("watchdog")
        watchdog.send_signal(signal.SIGSTOP)
        try:
            for service in services:
                self.kill(service)
            yield
        finally:
            watchdog.send_signal(signal.SIGCONT)

    @contextmanager
    def cut_off(self, host):
        """Its VMs run on, and its worker neither speaks nor answers."""
        worker = self.process(host)
        worker.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            worker.send_signal(signal.SIGCONT)

    @contextmanager
    def unwritable(self, folder):
        """Even for root."""
        folder.mkdir(parents=True, exist_ok=True)
        subprocess.run(["chattr", "+i", folder], check=True)
        try:
            yield
        finally:
            subprocess.run(["chattr", "-i", folder], check=True)

    def cgroups(self, pattern=""):
        root = Path("/sys/fs/cgroup")
        name = f"{self.name}-*{pattern}"
        return [*root.glob(name), *root.glob(f"*/{name}")]

    def vmm_of(self, sandbox_id):
        pids = (self.cgroups(f"/{sandbox_id}")[0] / "cgroup.procs").read_text().split()
        return vmm_among(pids)

    def traces_of(self, sandbox_id):
        return self.cgroups(f"/{sandbox_id}") + list(
            self.data_dir.glob(f"volume/*/vms/*/{sandbox_id}")
        )

    def processes(self):
        """Every live process that came from this platform, found without its help."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                marks = [
                    process.environ().get("FIREYARD_DATA_DIR", "") + "\n",
                    Path(f"/proc/{process.pid}/cgroup").read_text(),
                    process.cwd(),
                ]
                if any(self.name in mark or mark == f"{self.data_dir}\n" for mark in marks):
                    found.append(process)
        return [process for process in found if is_alive(process)]


def vmm_among(pids):
    """KVM adds kernel threads, which have no command line, to a VM's cgroup."""
    (vmm,) = [process for pid in pids if (process := psutil.Process(int(pid))).cmdline()]
    return vmm


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
