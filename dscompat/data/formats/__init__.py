"""Conversion of rows in any supported format to one representation."""
