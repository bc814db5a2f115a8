"""Cures for faults of Thunder's that no contract can state. Each has a test that fails once it is not needed."""
