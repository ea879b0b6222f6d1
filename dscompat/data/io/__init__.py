"""Readers for rows in files, directories, the Hub and in-memory datasets."""
