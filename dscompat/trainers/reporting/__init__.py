"""Metrics, loggers, callbacks and Hub uploads."""
