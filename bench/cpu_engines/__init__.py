"""The engines that end_to_end.py and engine_peers.py time, each in a process of its own."""
