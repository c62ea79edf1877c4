"""What workers push to a run's watchers, within a process or through Valkey. It moves only while someone watches."""
