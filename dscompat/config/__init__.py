"""The configs of the trainers. No module of this package imports torch."""
