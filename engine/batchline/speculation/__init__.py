"""Drafts tokens ahead, and verifies the drafts. No torch: the simulator uses it too."""
