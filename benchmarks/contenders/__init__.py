"""Each module has a function for each task that it can do, named after the task."""
