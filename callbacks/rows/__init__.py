"""The on-disk store of captured rows. Nothing here knows about callbacks or the Trainer."""
