"""Settings, the grid, and running each of its points."""
