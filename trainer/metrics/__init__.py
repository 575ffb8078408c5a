"""What `self.log` records, and how it is combined over batches and ranks."""
