"""What `--finetune-from-model` takes from the model besides its weights, and how it adds rows."""
