import json
import secrets
import ssl

import pytest

from fireyard.control.secrets.envelope import KeyFile, decrypt, encrypt
from fireyard.guest import trust
from fireyard.model.errors import UnavailableError
from fireyard.serving.certificates import Issuer, new_private_key


async def test_the_first_key_of_a_file_encrypts_and_any_decrypts(tmp_path):
    old, new, file = secrets.token_hex(32), secrets.token_hex(32), tmp_path / "master-key"
    file.write_text(old)
    master = KeyFile(file)
    before = await encrypt(master, "before", {})

    file.write_text(f"\ufeff{new.upper()}\r\n{old}\r\n")
    after = await encrypt(master, "after", {})
    assert await decrypt(master, before, {}) == "before"

    file.write_text(new)
    assert await decrypt(master, after, {}) == "after"
    with pytest.raises(UnavailableError, match="Cannot decrypt"):
        await decrypt(master, before, {})


@pytest.mark.parametrize("content", ["", "ab" * 31, "ab" * 64, f"{'ab' * 32}\nnot a key"])
async def test_a_spoilt_key_file_seals_nothing(tmp_path, content):
    (file := tmp_path / "master-key").write_text(secrets.token_hex(32))
    master = KeyFile(file)
    file.write_text(content)

    with pytest.raises(UnavailableError, match="lines of 64 hexadecimal digits"):
        await encrypt(master, "value", {})


def test_a_renewal_replaces_our_authorities_and_keeps_the_images_own(tmp_path, monkeypatch):
    bundle, link = tmp_path / "bundle.crt", tmp_path / "cert.pem"
    for name, path in {
        "_BUNDLE": bundle,
        "_OTHER_BUNDLES": (link,),
        "_EGRESS_CA": tmp_path / "fireyard.crt",
        "_RED_HAT_ANCHORS": tmp_path / "none",
        "_CHROMIUM_SETTINGS": (tmp_path,),
    }.items():
        monkeypatch.setattr(trust, name, path)
    roots = {name: Issuer.new_root(name, new_private_key()).certificate for name in "abc"}
    bundle.write_text(roots["a"].rstrip())
    link.symlink_to(bundle)

    for ours in ("b", "bc", "c"):
        trust.use_gateway(resolver="", authority="".join(map(roots.get, ours)), is_renewal=True)

        loaded = ssl.create_default_context(cafile=link).get_ca_certs()
        assert sorted(root["subject"][0][0][1] for root in loaded) == ["a", *ours]
        policy = json.loads((tmp_path / "policies/managed/fireyard.json").read_text())
        assert policy["CACertificates"] == ["".join(roots[n].splitlines()[1:-1]) for n in ours]
    assert link.is_symlink()
