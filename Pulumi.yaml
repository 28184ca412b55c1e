name: fireyard
description: Fireyard on AWS, or in any Kubernetes cluster
runtime:
  name: python
  options:
    toolchain: pip
    virtualenv: .venv
main: infra
stackConfigDir: stacks
options:
  # Pulumi records an update that AWS rejected as if it had succeeded. See infra/aws/retries.py.
  refresh: always
