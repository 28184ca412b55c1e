name: fireyard
description: Fireyard on bare-metal EKS
runtime:
  name: python
  options:
    toolchain: pip
    virtualenv: .venv
main: infra
stackConfigDir: stacks
options:
  # Pulumi records an update that AWS refused as if it had been made. See infra/retries.py.
  refresh: always
