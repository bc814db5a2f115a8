"""CUDA graphs with eager's meaning. `partition` decides what is captured; `region`, `graph` and `pool` run it."""
