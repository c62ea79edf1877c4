"""The steps themselves: the only place where I/O and the user's code run."""
