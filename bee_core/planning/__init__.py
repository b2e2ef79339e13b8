"""All that happens once for a run: the blueprint, its placement and its fit in memory."""
