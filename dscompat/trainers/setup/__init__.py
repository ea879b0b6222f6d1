"""Building a run from a trainer's arguments."""
