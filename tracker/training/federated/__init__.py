"""Federated averaging: ``federate``, splits for experiments, and the default aggregation rule."""
