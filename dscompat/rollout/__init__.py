"""Generators, environments, and the collector that runs rollouts with them."""
