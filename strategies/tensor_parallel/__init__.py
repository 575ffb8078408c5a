"""The parts of ModelParallelStrategy: several ranks compute one batch, each with a part of the split layers."""
