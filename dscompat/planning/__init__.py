"""Estimates of a run's memory and communication, computed from its models' configs without loading weights."""
