"""The benchmarks: ``python -m benchmarks --help``. docs/performance.md gives the method."""
