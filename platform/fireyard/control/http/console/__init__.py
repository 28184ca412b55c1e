"""The web console: static files that call the public API, and the guard on their origin."""
