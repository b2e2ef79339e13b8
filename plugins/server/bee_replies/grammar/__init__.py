"""Holding a reply to a grammar, with llguidance and its dialect of Lark."""
