"""Multi-turn episodes in which the model calls tools."""
