"""From a graph to dispatches, for one shape of batch. `graph` is the way in."""
