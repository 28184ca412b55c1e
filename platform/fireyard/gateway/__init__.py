"""The egress gateway: DNS, network policy, TLS and credentials for all of a host's sandboxes.

The gateway is unprivileged and stores nothing. The worker passes it each sandbox's listening
sockets and settings, and does so again when either component restarts.

A guest's connection is accepted in `inbound/listeners.py` and served by `inbound/flow.py`, which
asks `routing.py` whether to pass, inspect or deny it. `http/proxy.py` serves inspected connections,
and adds and masks secrets with `credentials/`. `outbound/dialer.py` connects to the host.
`transport/` has the sockets and TLS, and `quotas/` has each sandbox's limits.
"""
