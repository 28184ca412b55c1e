"""The worker: the component on each host that runs VMs, with their disks and networks.

Start reading at `api`, which lists what the control plane can request.

`sandboxes` carries out those requests. `machines` combines a VMM driver (`vmm`) with the channel to
a guest's agent (`agent`). `boot` makes boot snapshots, `storage` uploads and caches, and `building`
imports images. `egress` talks to the gateway, `control_plane` registers and sends heartbeats, and
`usage` measures pressure.
"""
