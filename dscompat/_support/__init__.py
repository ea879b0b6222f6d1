"""Utilities for every layer, none of which depends on DeepSpeed's API."""
