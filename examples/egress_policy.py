"""Give a sandbox a network policy, tighten the policy, and see why a request was denied."""

from fireyard import Sandbox


def fetch_status(box: Sandbox, url: str) -> str:
    """Return the HTTP status that the sandbox gets for the URL."""
    return box.run(["curl", "-s", "-o", "/dev/null", "-w", "%{http_code}", url]).stdout


with Sandbox.create(network={"allow": ["pypi:read"]}) as box:
    # `pip install` would work now. The gateway answers any other request itself.
    print("Not on the allowlist:", fetch_status(box, "http://tracker.example.test"))

    # Install dependencies first, and then cut the network before untrusted code runs.
    box.update(network={"mode": "none"})
    print("With no network:", fetch_status(box, "http://uploads.example.test"))

    for decision in box.egress(allowed=False):
        print("Denied:", decision.protocol, decision.host, decision.rule)
