"""What tests and benchmarks share: inputs, the tolerance rule, a tracer, offline compilation."""
