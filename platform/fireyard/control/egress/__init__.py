"""Network policies and credentials, and their delivery to gateways."""
