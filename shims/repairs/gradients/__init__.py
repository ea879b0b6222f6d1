"""Repairs to how gradients are scaled, accumulated, reduced and read."""
