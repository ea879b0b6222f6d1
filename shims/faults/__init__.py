"""The table of DeepSpeed's faults, with their conditions and their error patterns."""
