"""The callbacks that are imported on first use, because few runs need them."""
