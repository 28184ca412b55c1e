"""`fireyard login`, and the SDK's use of the login, through TLS with a private CA."""

import asyncio
import ssl
import stat
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from fireyard import AsyncClient, AuthenticationError, InvalidRequestError
from fireyard.cli.main import new_app
from fireyard.client.transport import find_platform
from fireyard.local.layout import DataDir
from fireyard.local.server_certificate import ensure_generated_certificate
from fireyard.model.connection import Connection
from fireyard.system.programs import HostError


@pytest.fixture(autouse=True)
def login_file(tmp_path, monkeypatch):
    monkeypatch.delenv("FIREYARD_LOGIN_DIR", raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("FIREYARD_DATA_DIR", str(tmp_path / "no-platform"))
    return tmp_path / "config/fireyard/connection.json"


@pytest.fixture
async def server(control, tmp_path):
    """The control plane behind TLS. `hellos` has an item for each attempt to connect."""
    data, hellos = DataDir(tmp_path / "server"), []
    ensure_generated_certificate(data, ["localhost"])
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(*(data.generated_ca.with_name(name) for name in ("tls.crt", "tls.key")))
    tls.sni_callback = lambda _, name, __: hellos.append(name)

    async def copy(reader, writer):
        while block := await reader.read(65536):
            writer.write(block)
        writer.close()

    async def forward(reader, writer):
        back = await asyncio.open_connection(*control.url.removeprefix("http://").split(":"))
        await asyncio.gather(copy(reader, back[1]), copy(back[0], writer), return_exceptions=True)

    listener = await asyncio.start_server(forward, "127.0.0.1", 0, ssl=tls)
    url = f"https://localhost:{listener.sockets[0].getsockname()[1]}"
    yield SimpleNamespace(url=url, ca=data.generated_ca, hellos=hellos)
    listener.close()


async def fireyard(*arguments, stdin=""):
    done = await asyncio.to_thread(
        CliRunner().invoke, new_app([]), list(map(str, arguments)), stdin, catch_exceptions=False
    )
    assert done.exit_code == 0, done.output
    return done.stdout


async def test_the_sdk_and_env_use_the_login_until_logout(control, server, login_file):
    tenant = await control.new_tenant("acme")
    key_id = (await tenant.identity()).id
    server.ca.write_text(server.ca.read_text(), "utf-8-sig", newline="\r\n")

    await fireyard("login", f"{server.url}/", "--ca-file", server.ca, stdin=f"{tenant.key}\r\n")

    assert stat.S_IMODE(login_file.stat().st_mode) == 0o600
    assert (await AsyncClient().identity()).id == key_id
    assert (await AsyncClient(server.url, control.api_key).identity()).is_operator
    assert f"export E2B_API_URL={server.url}\n" in await fireyard("env")

    await fireyard("logout")

    with pytest.raises(AuthenticationError, match="fireyard login"):
        AsyncClient()


async def test_an_untrusted_certificate_fails_at_the_first_attempt(control, server):
    with pytest.raises(InvalidRequestError, match=r"not trusted: unable to get.*--ca-file"):
        await AsyncClient(server.url, control.api_key).identity()

    assert len(server.hellos) == 1


async def test_a_login_that_does_not_work_keeps_the_earlier_login(control, server, login_file):
    await fireyard("login", control.url, stdin=control.api_key)
    before, key, trust = login_file.read_text(), control.api_key, ("--ca-file", server.ca)
    by_address = server.url.replace("localhost", "127.0.0.1")

    for arguments, stdin, cause in [
        ((server.url,), key, "not trusted"),
        ((by_address, *trust), key, "IP address mismatch"),
        ((server.url, *trust), "e2b_" + "0" * 40, "key"),
        ((server.url, *trust), "", "No API key"),
        ((server.url, *trust), "x" * 1025, "over 1024 bytes"),
        ((server.url, "--ca-file", server.ca.with_name("tls.key")), key, "no valid certificate"),
        ((control.url.replace("http", "https"), *trust), key, "does not serve TLS"),
        (("http://fireyard.invalid",), key, "unencrypted"),
    ]:
        with pytest.raises((HostError, InvalidRequestError, AuthenticationError), match=cause):
            await fireyard("login", *arguments, stdin=stdin)

    assert login_file.read_text() == before


def test_a_stored_key_goes_only_to_its_own_url(login_file, tmp_path, monkeypatch):
    login_file.parent.mkdir(parents=True)
    login = Connection(url="https://remote.invalid", api_key="stored")
    login_file.write_text(login.model_dump_json(indent=2), "utf-8-sig", newline="\r\n")
    assert find_platform(None, None) == (login.url, "stored")
    with pytest.raises(AuthenticationError):
        find_platform("https://other.invalid", None)

    DataDir(tmp_path).write_connection(Connection(url="http://127.0.0.1:9", api_key="local"))
    monkeypatch.setenv("FIREYARD_DATA_DIR", str(tmp_path))

    assert find_platform(None, None) == ("http://127.0.0.1:9", "local")
    assert find_platform(login.url, None) == (login.url, "stored")


def test_a_damaged_login_is_an_error_unless_it_is_not_needed(login_file):
    login_file.parent.mkdir(parents=True)
    login_file.write_text("{")

    with pytest.raises(AuthenticationError, match="Cannot read the login"):
        AsyncClient()
    assert find_platform("https://a.invalid", "key") == ("https://a.invalid", "key")


async def test_behind_a_proxy_metrics_need_a_key_even_on_loopback(start_control):
    control = await start_control(public_url="https://box.test")

    assert (await control.http.get("/metrics")).status_code == 200
    del control.http.headers["Authorization"]
    assert (await control.http.get("/metrics")).status_code == 401
