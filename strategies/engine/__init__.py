"""The parts that a Strategy is made of: placement, gradient reduction and the optimizer step."""
