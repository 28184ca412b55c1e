"""The worker's part in egress: configuring the gateway, its decisions, and guests' CAs."""
