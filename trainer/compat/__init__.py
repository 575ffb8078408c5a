"""Other names for the same things: Lightning's, and those in older pickles."""
