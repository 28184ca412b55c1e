"""Building templates.

`submit` checks and records a request, and `runner` runs the build in the background. `plan` turns
the request into stages of steps. Each step has a cache key that covers every step before it.

`builder` runs the steps in an ordinary sandbox, and takes a snapshot after each step. A later build
starts from the last snapshot whose key matches. The final snapshot's disk becomes the template
version.
"""
