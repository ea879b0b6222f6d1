"""TRL's recipes."""
