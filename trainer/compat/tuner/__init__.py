"""Finding a learning rate and a batch size by trial runs that leave no trace."""
