"""What the callbacks that save checkpoints are made of."""
