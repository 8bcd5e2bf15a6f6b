"""Any training script as a task: `--run COMMAND`."""
