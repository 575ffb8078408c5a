"""Progress bars: their base class, and the ones that draw with tqdm and with Rich."""
