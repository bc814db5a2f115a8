"""Helpers on Thunder's traces: symbols, primitives, liveness, source lines and Dynamo's subgraphs."""
