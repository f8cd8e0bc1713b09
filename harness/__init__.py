"""What tests and benchmarks both use. It imports neither."""
