"""What a model is, for the runtime and the simulator alike. Loads no torch."""
