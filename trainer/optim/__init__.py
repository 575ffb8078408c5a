"""One update of the weights, shared by the Trainer, Fabric and the planner."""
