"""E2B's API, as a translation onto the services that the native one uses."""
