"""Coordination of a run's ranks: process groups, synchronization checks, signals and the watchdog."""
