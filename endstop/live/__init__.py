"""Live text, which moves only while someone watches: within a process, through Valkey, or in heartbeats."""
