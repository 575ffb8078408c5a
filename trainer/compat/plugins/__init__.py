"""The objects that `plugins=` takes. Import them from `fulmen.plugins`."""
