"""What `fireyard up` refuses before it changes anything."""

import pytest

from fireyard.local.layout import DataDir, LocalConfig
from fireyard.local.preflight import find_required_vmm, require_complete_data
from fireyard.local.settings import validate_settings
from fireyard.local.vmm_choice import choose_vmm
from fireyard.system.programs import HostError

PUBLIC = {"FIREYARD_LISTEN": "0.0.0.0", "FIREYARD_PUBLIC_URL": "https://box.test"}


@pytest.fixture
def data(tmp_path):
    return DataDir(tmp_path)


def touch(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()


def record_start(data):
    data.write_config(
        LocalConfig(
            port=7720,
            workers=1,
            vmm="qemu",
            firecracker_dir=None,
            guest_bundle_dir=data.root,
            database_url=None,
        )
    )


@pytest.mark.parametrize("leftover", ["master-key", "objects/packs/a"])
def test_a_missing_database_is_an_error_only_beside_other_data(data, leftover):
    for name in ("settings.json", "logs/postgres.log", "hosts/1.json", "volume.btrfs"):
        touch(data.root / name)  # A first start that failed leaves these.
    require_complete_data(data, validate_settings({}))

    touch(data.root / leftover)

    with pytest.raises(HostError, match=r"database is missing.*fireyard backup restore"):
        require_complete_data(data, validate_settings({}))


def test_a_missing_master_key_is_not_replaced(data):
    record_start(data)
    touch(data.root / "postgres/data/PG_VERSION")

    with pytest.raises(HostError, match="master-key is missing"):
        require_complete_data(data, validate_settings({}))


@pytest.mark.parametrize(
    "variables",
    [PUBLIC, {"FIREYARD_LISTEN": "192.0.2.7"}, {"FIREYARD_PUBLIC_URL": "https://a.test"}],
)
def test_beyond_loopback_auto_never_becomes_qemu(data, variables):
    settings = validate_settings(variables)
    with pytest.raises(HostError, match=r"(?s)no KVM.*does not fall back to QEMU"):
        choose_vmm(None, lambda: "no KVM", None, None, settings.may_fall_back_to_qemu())

    record_start(data)
    touch(data.worker_dir(1) / "vms/qemu/abc/record.json")

    with pytest.raises(HostError, match="not a security boundary"):
        find_required_vmm(data, settings)
    assert (
        find_required_vmm(data, validate_settings(variables | {"FIREYARD_VMM": "qemu"})) == "qemu"
    )
    assert find_required_vmm(data, validate_settings({"FIREYARD_LISTEN": "127.0.0.1"})) == "qemu"
