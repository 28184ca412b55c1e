"""Users' text files read the same, whichever encoding an editor or a shell chose."""

import io

import pytest
import typer

from fireyard.cli.credentials import _source
from fireyard.cli.templates import PASSWORD_VARIABLE, _read_login
from fireyard.client.contexts import read_text
from fireyard.model.credentials import UpdateCredential
from fireyard.model.errors import InvalidRequestError
from fireyard.simulation.trace import read_trace

DOCKERFILE = "FROM x\r\nRUN echo é 日本\r\n"
VALUE = "s3cret-Value_0123456789+/="
TRACE = "durée;nombre\r\n0;950\r\n1\xa0800;1\xa0200\r\n3\xa0600;12\xa0500\r\n"
CURVE = [(0, 950), (1800, 1200), (3600, 12_500)]

in_unicode = pytest.mark.parametrize(
    ("encoding", "bom"),
    [
        (encoding, bom)
        for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
        for bom in ("", "\ufeff")
    ],
)
not_unicode = pytest.mark.parametrize(
    "content",
    [
        pytest.param("RUN café au lait".encode("cp1252"), id="cp1252"),
        pytest.param("RUN true".encode("utf-16")[:-1], id="truncated UTF-16"),
        pytest.param(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", id="binary"),
    ],
)


@pytest.fixture
def saved(tmp_path):
    def saved(content):
        (tmp_path / "file").write_bytes(content)
        return tmp_path / "file"

    return saved


@in_unicode
def test_a_dockerfile_is_read(saved, encoding, bom):
    assert read_text(saved((bom + DOCKERFILE).encode(encoding))) == "FROM x\nRUN echo é 日本\n"


@in_unicode
def test_a_credentials_value_is_read(saved, encoding, bom):
    file = saved(f"{bom}{VALUE}\r\n".encode(encoding))

    assert UpdateCredential(**_source(file, None, None)).value == VALUE


@in_unicode
def test_a_trace_is_read(saved, encoding, bom):
    assert read_trace(saved((bom + TRACE).encode(encoding))) == CURVE


@pytest.mark.parametrize("code_page", ["cp1252", "latin-1", "cp1250", "cp850", "mac-roman"])
def test_a_trace_in_a_legacy_code_page_is_read(saved, code_page):
    assert read_trace(saved(TRACE.encode(code_page))) == CURVE


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("0,5\n60,7", 7),
        ("é;n\n0;5\n60;7", 7),
        ("0;5\n60;1\xa0200", 1200),
        ("0;5\n60;1\u2019200", 1200),
    ],
)
def test_a_short_trace_is_read(saved, encoding, text, count):
    assert read_trace(saved(text.encode(encoding))) == [(0, 5), (60, count)]


@pytest.mark.parametrize(
    ("title", "code_page"),
    [("время;число", "cp1251"), ("需要;数", "shift_jis"), ("Größe;n", "cp850")],
)
def test_a_header_in_any_code_page_does_no_harm(saved, title, code_page):
    assert read_trace(saved(f"{title}\n0;5\n60;7".encode(code_page))) == [(0, 5), (60, 7)]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_trace_is_read_when_only_its_end_shows_the_encoding(saved, encoding):
    text = "".join(f"{second};5\n" for second in range(40_000)) + "40000;1\xa0200\n"

    assert read_trace(saved(text.encode(encoding)))[-1] == (40_000, 1200)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["", "*", "*\n", "é\n", "RUN echo '\x1b[1mhi'\n", "GIF89a\n"])
def test_a_short_or_unusual_build_file_is_read(saved, encoding, text):
    assert read_text(saved(text.encode(encoding))) == text


@in_unicode
def test_a_registry_password_is_read_from_stdin(monkeypatch, encoding, bom):
    monkeypatch.delenv(PASSWORD_VARIABLE, raising=False)
    piped = io.BytesIO(f"{bom}pässword\r\n".encode(encoding))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(piped))

    assert _read_login("me@ghcr.io", None) == {
        "ghcr.io": {"username": "me", "password": "pässword"}
    }


@not_unicode
def test_a_dockerfile_is_rejected_and_not_guessed_at(saved, content):
    with pytest.raises(InvalidRequestError, match=r"file is not UTF-8.*Save it as UTF-8"):
        read_text(saved(content))


@not_unicode
def test_a_credentials_value_is_rejected_and_not_guessed_at(saved, content):
    with pytest.raises(typer.BadParameter, match=r"not UTF-8.*Save it as UTF-8"):
        _source(saved(content), None, None)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not a text file; save it as CSV"),
        ("0,5\n60,12".encode("utf-16")[:-1], "line 2: '1\ufffd' is not a number"),
        ("0,5\n60,100\u2013200".encode("cp1252"), "line 2: '100\u2013200' is not a number"),
    ],
)
def test_a_damaged_trace_is_rejected(saved, content, complaint):
    with pytest.raises(InvalidRequestError, match=complaint):
        read_trace(saved(content))
