"""The profilers that measure something. Import them from `fulmen.profilers`."""
