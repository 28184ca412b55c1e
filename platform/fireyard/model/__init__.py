"""The types, limits and errors that the control plane, workers, gateways and clients share.

Class docstrings and `Field` descriptions of the public types become the OpenAPI reference. This
package imports no other Fireyard package.
"""
