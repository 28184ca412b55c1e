"""SQL for credentials and the gateways' egress decisions."""
