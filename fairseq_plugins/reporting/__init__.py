"""What a run tells its user: its config, its files in the save directory, and its progress."""
