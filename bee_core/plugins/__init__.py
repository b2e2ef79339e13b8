"""Finding plugins, resolving their options, and matching needs against what is offered."""
