"""`inductor_ex`, the fusion executor that hands regions of a trace to Inductor."""
