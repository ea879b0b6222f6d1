"""Tokenized datasets, cached on disk or streamed."""
