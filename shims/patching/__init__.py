"""The mechanism that applies and reverts the repairs."""
