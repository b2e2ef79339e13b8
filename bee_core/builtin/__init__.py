"""What core offers through the same hooks as any plugin."""
