"""`Trainer.check`: short fits of a copy of the run, and what they show. It is imported when it is called."""
