"""A platform and a web server, in two network namespaces that lead only to each other."""
