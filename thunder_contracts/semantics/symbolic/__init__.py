"""`thunder.jit(..., cache="symbolic values")`: from Thunder's symbolic numbers to sizes with guards."""
