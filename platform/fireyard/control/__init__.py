"""The control plane: the HTTP API, and the controllers that one elected replica runs.

The packages form layers. Each may import only from the layers below it:

    http, controllers             entry points; only these see all of `wiring.Services`
    fleet, builds, credentials    hosts' lifecycles, template builds, injected credentials
    guest                         commands and files inside a sandbox
    sandboxes                     the lifecycle; start at `state_machine.py`
    scheduling, egress            choosing hosts; delivering network settings
    workers                       the client for workers
    secrets, tenancy              encryption and CAs; API keys and rate limits
    cloud, runtime                Auto Scaling; background tasks, clock and metrics
"""
