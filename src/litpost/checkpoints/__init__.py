"""What a checkpoint holds, and how it is written, checked and read."""
