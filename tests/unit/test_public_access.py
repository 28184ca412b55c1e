"""--listen and --public-url, and the certificate that goes with them."""

import socket
import ssl
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from fireyard.local.layout import DataDir
from fireyard.local.preflight import check_settings, read_own_certificate
from fireyard.local.public_access import plan_public_access
from fireyard.local.server_certificate import ensure_generated_certificate, install_own_certificate
from fireyard.local.settings import validate_settings
from fireyard.serving.certificates import Issuer, new_private_key, private_key_pem
from fireyard.system.programs import HostError

NAME = "https://box.test"


@pytest.mark.parametrize(
    ("listen", "public_url", "listener", "url", "ports_url"),
    [
        ("0.0.0.0", NAME, ("0.0.0.0", 443), NAME, NAME),
        ("::", "HTTPS://Box.Test:443/", ("::", 443), NAME, NAME),
        ("0.0.0.0", f"{NAME}:8443", ("0.0.0.0", 8443), f"{NAME}:8443", f"{NAME}:8443"),
        ("[::]:8443", NAME, ("::", 8443), NAME, NAME),
        ("192.0.2.7", None, ("192.0.2.7", 7723), "https://192.0.2.7:7723", None),
        ("192.0.2.7:7720", None, ("192.0.2.7", 7720), "https://192.0.2.7:7720", None),
        ("2001:db8::7", None, ("2001:db8::7", 7723), "https://[2001:db8::7]:7723", None),
        (None, NAME, None, NAME, NAME),
    ],
)
def test_the_listener_and_the_urls_follow_from_the_options(
    listen, public_url, listener, url, ports_url
):
    public = plan_public_access(listen, public_url, None, 7720)

    assert (public.listener and (public.listener.address, public.listener.port)) == listener
    assert (public.url, public.ports_url, public.is_beyond_loopback) == (url, ports_url, True)


@pytest.mark.parametrize(
    ("listen", "public_url", "ports_url", "cause"),
    [
        ("0.0.0.0", None, None, "needs the URL that clients use"),
        ("0.0.0.0", f"{NAME}:7720", None, "plain HTTP on 127.0.0.1:7720"),
        *(
            (bad, NAME, None, "Give an IP address")
            for bad in ("box.test", ":443", "0.0.0.0:0", "0.0.0.0:65536", "0.0.0.0/8", "a@0.0.0.0")
        ),
        *(
            ("0.0.0.0", bad, None, "must be https://HOST")
            for bad in (
                *("box.test", "http://box.test", f"{NAME}/api", f"{NAME}:x", "https://a@box.test"),
                *("https://0.0.0.0", "https://bücher.test", "https://10.0.0.256", "https://[::"),
                "https://" + "a." * 127 + "test",
            )
        ),
        ("0.0.0.0", "https://api.box.test", NAME, "includes the API's name"),
        ("0.0.0.0", NAME, "ports.test", "needs a host name"),
    ],
)
def test_a_bad_address_is_rejected_with_its_cause(listen, public_url, ports_url, cause):
    with pytest.raises(HostError, match=cause):
        plan_public_access(listen, public_url, ports_url, 7720)


def shake_hands(tls_dir, ca_file, host):
    """OpenSSL's own verdict on the folder that the control plane is given."""
    server = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    server.load_cert_chain(tls_dir / "tls.crt", tls_dir / "tls.key")
    client = ssl.create_default_context(cafile=ca_file)
    client.verify_flags |= ssl.VERIFY_X509_STRICT
    one, other = socket.socketpair()
    with one, other, ThreadPoolExecutor() as threads:
        threads.submit(server.wrap_socket, one, server_side=True)
        client.wrap_socket(other, server_hostname=host).close()


def test_a_generated_ca_covers_the_api_and_its_ports_and_is_kept(tmp_path):
    data, names = DataDir(tmp_path), plan_public_access("::", NAME, None, 7720).certificate_names
    folder = data.generated_ca.parent

    assert ensure_generated_certificate(data, names)
    first_ca = data.generated_ca.read_text()
    assert not ensure_generated_certificate(data, names)

    assert data.generated_ca.read_text() == first_ca
    for host in ("box.test", "8000-abc.box.test"):
        shake_hands(folder, data.generated_ca, host)
    with pytest.raises(ssl.SSLCertVerificationError):
        shake_hands(folder, data.generated_ca, "other.test")
    (key,) = [file for file in folder.iterdir() if "PRIVATE KEY" in file.read_text()]
    assert (key.name, stat.S_IMODE(key.stat().st_mode)) == ("tls.key", 0o600)

    assert ensure_generated_certificate(data, ["2001:db8::7"])
    shake_hands(folder, data.generated_ca, "2001:db8::7")


def own_settings(folder, **changes):
    variables = {
        "FIREYARD_LISTEN": "0.0.0.0",
        "FIREYARD_PUBLIC_URL": NAME,
        "FIREYARD_TLS_CERT": str(folder / "cert.pem"),
        "FIREYARD_TLS_KEY": str(folder / "key.pem"),
    }
    return validate_settings(variables | changes)


def write_own(folder, lifetime=timedelta(days=90), other_hosts=("*.box.test",)):
    """A chain with an intermediate CA, as a public CA issues it."""
    root, middle_key, key = (
        Issuer.new_root("root", new_private_key(), path_length=1),
        new_private_key(),
        new_private_key(),
    )
    middle = Issuer.load(
        root.delegate("middle", middle_key.public_key()), private_key_pem(middle_key)
    )
    leaf = middle.certify("box.test", key.public_key(), lifetime=lifetime, other_hosts=other_hosts)
    (folder / "cert.pem").write_text(leaf + middle.certificate)
    (folder / "key.pem").write_text(private_key_pem(key))
    (folder / "root.pem").write_text(root.certificate)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_an_operators_chain_is_served_whole(tmp_path, encoding, newline):
    write_own(tmp_path)
    for file in (tmp_path / "cert.pem", tmp_path / "key.pem"):
        file.write_text(file.read_text(), encoding, newline=newline)
    data, settings = DataDir(tmp_path / "data"), own_settings(tmp_path)

    assert check_settings(data, settings) == []
    folder = install_own_certificate(data, read_own_certificate(settings))

    shake_hands(folder, tmp_path / "root.pem", "box.test")


def test_an_expired_certificate_and_a_missing_wildcard_do_not_stop_a_boot(tmp_path):
    write_own(tmp_path, lifetime=timedelta(hours=-1), other_hosts=())

    wildcard, expiry = check_settings(DataDir(tmp_path), own_settings(tmp_path))

    assert "does not cover *.box.test" in wildcard
    assert "valid only until" in expiry


def test_an_unusable_certificate_is_rejected_with_its_cause(tmp_path):
    write_own(tmp_path)
    (tmp_path / "other.pem").write_text(private_key_pem(new_private_key()))
    (tmp_path / "large.pem").write_bytes(bytes(2**20 + 1))
    encrypt = ["openssl", "pkey", "-in", "key.pem", "-out", "locked.pem", "-aes256"]
    subprocess.run([*encrypt, "-passout", "pass:secret"], cwd=tmp_path, check=True)

    for name, value, cause in [
        ("TLS_KEY", tmp_path / "other.pem", "does not match the first certificate"),
        ("TLS_KEY", tmp_path / "locked.pem", "has a passphrase"),
        ("TLS_KEY", tmp_path / "cert.pem", "holds no private key"),
        ("TLS_CERT", tmp_path / "key.pem", "holds no certificate"),
        ("TLS_CERT", tmp_path / "absent.pem", "No such file"),
        ("TLS_CERT", tmp_path / "large.pem", "limit of 1 MiB"),
        ("TLS_KEY", "", "needs all of"),
        ("LISTEN", "", "needs all of"),
        ("PUBLIC_URL", "https://other.test", "does not cover other.test"),
    ]:
        settings = own_settings(tmp_path, **{f"FIREYARD_{name}": str(value)})
        with pytest.raises(HostError, match=cause):
            check_settings(DataDir(tmp_path), settings)
