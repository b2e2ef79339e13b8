"""Tools for testing Bee and its plugins: a NumPy backend, tiny models and conformance suites."""
