"""The benchmark suites. Each module has `measure(target)`, which yields rows."""
