"""A sweep's figures. They use no pyplot, so they need no display and keep no state."""
