"""One package for each feature: its settings, networks, commands, metrics and report."""
