"""Starting, reading, following and controlling a run, from outside its workflow."""
