"""The Kubernetes objects of the platform. Nothing here imports `infra.aws` or the AWS provider.

The package is not named `kubernetes`, which would shadow the client library of that name
whenever infra/ is on `sys.path`.
"""
