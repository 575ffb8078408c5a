"""The toy models and data of Lightning's `demos`, with which tutorials and bug reports are written."""
