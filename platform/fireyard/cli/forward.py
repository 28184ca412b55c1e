"""`fireyard sandbox forward`: TCP between this machine and a sandbox, in either direction."""

import re
import signal
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Annotated

import typer

import fireyard
from fireyard.cli.options import SandboxId
from fireyard.cli.signals import handling_stop_signals

_HOST = r"\[[0-9A-Fa-f:.]+\]|[^:\[\]]*[^:\[\]0-9][^:\[\]]*"
_FORWARD = re.compile(rf"(?:({_HOST}):)?([0-9]{{1,5}})(?::(?:({_HOST}):)?([0-9]{{1,5}}))?")
_METAVAR = "[ADDRESS:]PORT[:[HOST:]PORT]"
_CHECK_SECONDS = 5


@dataclass(frozen=True)
class Forward:
    """Where to listen on one side, and what to connect to on the other. None means loopback."""

    address: str | None
    port: int
    host: str | None
    host_port: int


def parse_forward(text: str, option: str) -> Forward:
    """Parse a value of -L or -R, which has ssh's syntax."""
    if match := _FORWARD.fullmatch(text):
        address, host = (
            None if name in (None, "localhost") else name.strip("[]") for name in match.group(1, 3)
        )
        port, host_port = int(match[2]), int(match[4] or match[2])
        may_be_zero = option == "-L"
        if (port or may_be_zero) and host_port and max(port, host_port) <= 65_535:
            return Forward(address, port, host, host_port)
    advice = f"write {text!r} as {_METAVAR}, with ports from 1 to 65535"
    raise typer.BadParameter(advice, param_hint=option)


def forward(
    sandbox_id: SandboxId,
    local: Annotated[
        list[str] | None,
        typer.Option(
            "--local",
            "-L",
            metavar=_METAVAR,
            help="Listen here, and connect to the sandbox. Port 0 picks a free port. Repeatable.",
        ),
    ] = None,
    remote: Annotated[
        list[str] | None,
        typer.Option(
            "--remote",
            "-R",
            metavar=_METAVAR,
            help="Listen in the sandbox, and connect from here. Repeatable.",
        ),
    ] = None,
) -> None:
    """Forward TCP ports to or from a sandbox, until Ctrl-C.

    As with ssh, `-L 8080:80` makes the sandbox's port 80 this machine's port 8080, and `-R 11434`
    makes this machine's port 11434 reachable in the sandbox. The network policy does not apply.
    """
    inward = [parse_forward(text, "-L") for text in local or []]
    outward = [parse_forward(text, "-R") for text in remote or []]
    if not (inward or outward):
        raise typer.BadParameter("give at least one -L or -R")
    box = fireyard.Sandbox.connect(sandbox_id)
    with (
        suppress(KeyboardInterrupt),
        handling_stop_signals(signal.default_int_handler),
        ExitStack() as stack,
    ):
        for rule in inward:
            address = rule.address or "127.0.0.1"
            tunnel = box.ports.forward(
                rule.host_port, address=rule.host, local_address=address, local_port=rule.port
            )
            there = f"{rule.host or 'localhost'}:{rule.host_port}"
            print(f"{address}:{stack.enter_context(tunnel)} -> sandbox {there}", flush=True)
        for rule in outward:
            address, host = rule.address or "127.0.0.1", rule.host or "localhost"
            stack.enter_context(
                box.ports.reverse(
                    rule.port, address=address, local_host=host, local_port=rule.host_port
                )
            )
            print(f"sandbox {address}:{rule.port} -> {host}:{rule.host_port}", flush=True)
        while True:
            time.sleep(_CHECK_SECONDS)
            with suppress(fireyard.UnavailableError):
                box.refresh()  # This raises once the sandbox is deleted.
