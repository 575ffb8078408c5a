"""What `self.log` records, and how it is combined over batches and ranks."""

from fulmen.metrics.recorder import LatestMetrics

#: The name under which a Trainer pickled by version 0.1.0 holds its metrics.
Published = LatestMetrics
