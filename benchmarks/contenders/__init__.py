"""Each module has a function for each task that it can do: `sft`, `grpo` or `sampling`."""
