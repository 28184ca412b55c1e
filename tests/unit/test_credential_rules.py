import posixpath
import secrets
from urllib.parse import unquote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fireyard import UnavailableError
from fireyard.cli.credentials import _source
from fireyard.control.secrets.envelope import KeyFile, decrypt, encrypt
from fireyard.gateway.quotas.rate_limiter import TrafficRateLimiter
from fireyard.model.credentials import Binding, UpdateCredential

SECRET = "sk/0123456789+abcdef"
SEGMENTS = ["repo", "a", "..", ".", "%2e%2E", "%252e%252e", "..;x", "..%2f", "..%5c", "", "a%2Fb"]


@given(st.lists(st.sampled_from(SEGMENTS), max_size=5))
def test_no_reading_of_a_path_that_gets_a_credential_leaves_its_prefix(segments):
    binding = Binding(
        id="", name="", hosts=["a.test"], path_prefix="/repo/", methods=None, header=""
    )
    path = "/" + "/".join(segments)

    if binding.is_for("a.test", 443, "GET", path):
        for reading in (path, unquote(path), unquote(unquote(path))):
            resolved = posixpath.normpath(reading.replace("\\", "/").replace(";x", ""))
            assert f"{resolved}/".startswith("/repo/")
    else:
        assert segments[:1] != ["repo"] or any(".." in unquote(unquote(s)) for s in segments)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_value_reads_the_same_however_its_file_was_saved(tmp_path, encoding):
    (tmp_path / "value").write_bytes(f" {SECRET}\r\n\r\n".encode(encoding))

    assert UpdateCredential(**_source(tmp_path / "value", None, None)).value == SECRET


async def test_a_sealed_value_opens_only_under_its_own_key_and_context(tmp_path):
    for name in ("ours", "other"):
        (tmp_path / name).write_text(f"{secrets.token_hex(32)}\n")
    ours, other = KeyFile(tmp_path / "ours"), KeyFile(tmp_path / "other")

    sealed = await encrypt(ours, SECRET, {"id": "a"})

    assert await decrypt(ours, sealed, {"id": "a"}) == SECRET
    for key, context in ((other, {"id": "a"}), (ours, {"id": "b"})):
        with pytest.raises(UnavailableError, match="Cannot decrypt a stored secret"):
            await decrypt(key, sealed, context)


@given(st.lists(st.tuples(st.floats(0, 2), st.integers(0, 500)), max_size=50))
def test_the_rate_limiter_admits_its_rate_and_one_short_burst(steps):
    now, spent = 0.0, 0
    limiter = TrafficRateLimiter(100, lambda: now)
    for idle, size in steps:
        now += idle
        now += limiter.charge(size)
        spent += size

    assert spent <= 100 * (now + 0.25) + 1e-6
