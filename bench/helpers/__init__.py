"""What the commands in bench/ are built from."""
