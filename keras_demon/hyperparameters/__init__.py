"""What may change during a run without compiling again: values, the clock and multipliers."""
