"""What the checks in interop.d and the benchmarks share."""
