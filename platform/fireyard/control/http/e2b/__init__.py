"""The E2B-compatible API, which translates requests to the services that the native API uses."""
