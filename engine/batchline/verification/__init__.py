"""Checks of the scheduler that need no model: for our policies, and for a user's."""
