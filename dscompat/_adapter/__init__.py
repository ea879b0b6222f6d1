"""The implementation of the public adapter, whose names are imported from `dscompat`."""
