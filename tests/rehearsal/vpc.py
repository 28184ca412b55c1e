"""The stack's network: a sealed namespace, whose "internet" is the tests' own.

Servers that listen on its loopback are at SERVICES for everything else in it.
"""

from contextlib import ExitStack, contextmanager
from pathlib import Path

from fireyard.system.programs import run
from fireyard.worker.network import inside
from harness.internet import ADDRESSES, Internet
from harness.sealed import sealed_pair

SERVICES = "10.64.0.1"

_RULES = f"""
table ip vpc {{
    chain to_loopback {{
        type nat hook prerouting priority dstnat
        ip daddr {SERVICES} tcp dport != {{ 53, 443 }} dnat to 127.0.0.1
    }}
    chain nat_gateway {{
        type nat hook postrouting priority srcnat
        oifname out masquerade
    }}
}}
"""


@contextmanager
def vpc(folder):
    """This thread is in it for the block, and so is all that it starts. Yields the internet."""
    with ExitStack() as stack:
        ours, theirs = stack.enter_context(sealed_pair(ADDRESSES))
        internet = stack.enter_context(Internet(ours, theirs, folder).running())
        stack.enter_context(inside(ours.path))
        run("ip", "address", "add", SERVICES, "dev", "lo")
        for name in ("ip_forward", "conf/all/route_localnet"):
            Path("/proc/sys/net/ipv4", name).write_text("1")
        run("nft", "--file", "-", stdin=_RULES.encode())
        yield internet


def node_address(number):
    return f"10.64.{number}.10"


def router_address(number):
    return f"10.64.{number}.1"


def pod_range(number):
    """As under the VPC CNI, pods have addresses of the VPC, and nothing translates them."""
    return f"10.64.{100 + number}.0/24"


def plug_in(number):
    """Returns the name of a tap for that node."""
    tap = f"node{number}"
    commands = [
        f"tuntap add {tap} mode tap",
        f"address add {router_address(number)}/24 dev {tap}",
        f"link set {tap} up",
        f"route add {pod_range(number)} via {node_address(number)}",
    ]
    run("ip", "-batch", "-", stdin="\n".join(commands).encode())
    return tap
