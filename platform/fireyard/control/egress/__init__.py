"""Each sandbox's egress settings, and their delivery to gateways."""
