"""A sandbox behaves like an ordinary Linux machine."""

import pytest

from fireyard import Sandbox

TOOLS = "patch unzip zip xz zstd jq rsync make wget ssh scp modprobe"
MAKE_TUN = """
import fcntl, struct
with open("/dev/net/tun", "rb") as device:
    fcntl.ioctl(device, 0x400454CA, struct.pack("16sH", b"tun7", 1))
    print(open("/sys/class/net/tun7/type").read().strip())
"""
MOUNT_FUSE = """
import ctypes, os, struct
device = os.open("/dev/fuse", os.O_RDWR)
options = f"fd={device},rootmode=40000,user_id=0,group_id=0".encode()
assert ctypes.CDLL(None).mount(b"test", b"/mnt", b"fuse", 0, options) == 0
print(struct.unpack_from("II", os.read(device, 1 << 20))[1])
ctypes.CDLL(None).umount2(b"/mnt", 2)
"""
FUSE_INIT, ARPHRD_NONE = "26\n", "65534\n"


def disk_mib(box):
    return int(box.run("df --block-size=1M --output=size / | tail -n 1").stdout)


def test_modules_load_on_request_and_when_their_device_is_opened(box):
    loop = "truncate -s 8M disk; mkfs.ext4 -q disk; mount -o loop disk /mnt; ls /mnt; umount /mnt"

    assert box.run("modprobe br_netfilter && lsmod", user="root").stdout.count("br_netfilter")
    assert box.run("exec 3<>/dev/fuse 4<>/dev/net/tun").exit_code == 0, "any user may open these"
    assert box.run(["python", "-c", MAKE_TUN], user="root").stdout == ARPHRD_NONE
    assert box.run(["python", "-c", MOUNT_FUSE], user="root").stdout == FUSE_INIT
    assert box.run(loop, user="root").stdout == "lost+found\n"


def test_base_has_the_usual_tools_and_no_host_key(shared_box):
    found = shared_box.run(f"for tool in {TOOLS}; do command -v $tool; done").stdout

    assert [path.rpartition("/")[2] for path in found.split()] == TOOLS.split()
    assert shared_box.run("ls /etc/ssh/ssh_host_*").exit_code == 2


def test_a_running_sandboxes_disk_grows_and_stays_grown(platform, box):
    sleeper = box.start("sleep 1000")
    before = box.checkpoint()

    platform.cli("sandbox", "update", box.id, "--disk-mib", 6000)

    assert 5700 < disk_mib(box) <= 6000
    assert box.run("fallocate -l 5G big && echo kept >note").exit_code == 0
    box.suspend()
    platform.forget_local_snapshots()
    assert box.run("stat -c %s big; cat note").stdout == f"{5 << 30}\nkept\n"
    assert sleeper.info().exit is None
    box.rollback(before.id)
    assert (disk_mib(box) > 5700, box.files.exists("note")) == (True, False)
    platform.client.delete_checkpoint(before.id)


@pytest.mark.slow
def test_a_disk_grows_while_suspended_and_from_a_checkpoint(platform, box):
    saved = box.checkpoint()
    box.suspend()

    assert box.update(disk_mib=7000).state == "suspended"

    assert 6700 < disk_mib(box) <= 7000
    with Sandbox.create(client=platform.client, checkpoint=saved.id, disk_mib=5000) as copy:
        assert 4700 < disk_mib(copy) <= 5000
    platform.client.delete_checkpoint(saved.id)


@pytest.mark.slow
def test_a_boot_from_disk_takes_a_new_size(platform, box):
    box.files.write("note", "kept")
    box.suspend()
    size = ("--vcpus", 2, "--memory-mib", 768, "--disk-mib", 5000)

    platform.cli("sandbox", "resume", box.id, "--from-disk", *size)

    def seen():
        return box.run("nproc; free -m | awk '/Mem/ {print ($2 > 600)}'; cat note").stdout

    assert (seen(), 4700 < disk_mib(box) <= 5000) == ("2\n1\nkept", True)
    box.suspend()
    platform.forget_local_snapshots()
    assert seen() == "2\n1\nkept"


def test_a_noisy_command_keeps_the_start_and_the_end_of_its_output(shared_box, api):
    numbers = "".join(f"{number}\n" for number in range(1, 20_001))
    body = {"command": "seq 20000; exit 3", "max_output_bytes": 100}
    cut = len(numbers) - 100

    over_http = api.post(f"/v1/sandboxes/{shared_box.id}/commands", json=body).json()
    result = shared_box.run(body["command"], max_output_bytes=100)

    expected = (f"{numbers[:50]}\n[{cut} bytes cut]\n{numbers[-50:]}", cut, 3)
    assert (result.stdout, result.cut_bytes, result.exit_code) == expected
    assert (over_http["stdout"], over_http["cut_bytes"], over_http["exit_code"]) == expected


def test_binary_input_reaches_a_command_that_writes_while_it_reads(shared_box):
    data = bytes(range(256)) * 10_000

    assert shared_box.run(["cat"], stdin_bytes=data).stdout_bytes == data
    assert shared_box.run(["head", "-c", "2"], stdin_bytes=data).stdout_bytes == data[:2]


def test_a_copy_leaves_out_what_is_excluded_in_both_directions(platform, shared_box, tmp_path):
    names = ["a.py", "a.pyc", ".git/HEAD", "docs/build/x", "lib/docs/build/x", "lib/b.pyc"]
    for name in names:
        (tmp_path / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "tree" / name).write_text(name)
    options = ("--exclude", "*.pyc", "--exclude", ".git/", "--exclude", "docs/build")

    platform.cli("sandbox", "cp", *options, tmp_path / "tree", f"{shared_box.id}:/tmp/some")
    shared_box.files.upload(tmp_path / "tree", "/tmp/all")
    platform.cli("sandbox", "cp", *options, f"{shared_box.id}:/tmp/all", tmp_path / "back")

    uploaded = shared_box.run("find * .[a-z]* -type f | sort", cwd="/tmp/some").stdout.split()
    back = sorted(path.read_text() for path in (tmp_path / "back").rglob("*") if path.is_file())
    assert uploaded == back == ["a.py", "lib/docs/build/x"]


def test_a_sandboxes_share_of_busy_cpus_is_in_proportion_to_its_vcpus(platform, box):
    def weight_of(sandbox):
        folders = platform.cgroups(f"/{sandbox.id}")
        files = (folder / name for folder in folders for name in ("cpu.weight", "cpu.shares"))
        return next(int(file.read_text()) for file in files if file.exists())

    with platform.create(vcpus=2, memory_mib=256) as larger:
        assert weight_of(larger) == 2 * weight_of(box)
