"""Runnable examples: an executor with its contract, and a training job that needs it."""
