"""Finding the samples and the layer behind a non-finite value, by a replay. It is imported after the fault."""
