"""What a model is, for the runtime and the simulator alike. The simulator's use loads no torch."""
