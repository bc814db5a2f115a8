"""From a trace and its contracts to a plan. All of it is pure, and names no executor."""
