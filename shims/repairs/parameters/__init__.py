"""Repairs to how parameters are constructed, gathered and written."""
