"""The conversion of a recipe, in dscompat's keys or another tool's, to a job and its settings."""
