"""The contenders other than Endstop. Each is a process whose argument is its task queue."""
