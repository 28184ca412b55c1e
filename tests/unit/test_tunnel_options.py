import pytest
import typer

from fireyard.cli.forward import Forward, parse_forward


@pytest.mark.parametrize(
    ("text", "parsed"),
    [
        ("80", Forward(None, 80, None, 80)),
        ("0:80", Forward(None, 0, None, 80)),
        ("8080:localhost:80", Forward(None, 8080, None, 80)),
        ("0.0.0.0:8080", Forward("0.0.0.0", 8080, None, 8080)),
        ("8080:172.18.0.2:80", Forward(None, 8080, "172.18.0.2", 80)),
        ("[::1]:1:gpu-2:3", Forward("::1", 1, "gpu-2", 3)),
    ],
)
def test_forwards_are_written_as_for_ssh(text, parsed):
    assert parse_forward(text, "-L") == parsed


@pytest.mark.parametrize("text", ["", "0:80", "80:", "1:2:3", "65536", "host", "80:host"])
def test_a_bad_forward_is_refused_with_the_syntax(text):
    with pytest.raises(typer.BadParameter, match=r"write .* as \[ADDRESS:\]PORT"):
        parse_forward(text, "-R")
