"""An isolated network: a platform and a web server, in namespaces that reach only each other."""
