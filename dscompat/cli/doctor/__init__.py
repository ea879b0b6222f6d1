"""The `dscompat doctor` command."""
