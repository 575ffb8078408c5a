"""From the user's loaders to this rank's batches."""
