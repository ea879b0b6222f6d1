"""The `dscompat train` command."""
