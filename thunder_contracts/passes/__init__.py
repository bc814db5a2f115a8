"""Functions from a trace to a trace, one job each. `pipeline` puts them in order."""
