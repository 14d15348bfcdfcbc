"""What a run writes and shows: its folder, checkpoints, summary and reports."""
