"""The HTTP layer: the native API, the E2B API, exposed ports and the console."""
