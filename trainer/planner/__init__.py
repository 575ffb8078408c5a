"""`trainer.plan`: estimates memory by tracing one training step on a copy of the model that has no weights."""
