"""The CPU backend, driven without the engine."""

import pytest

from bee_core.testing.driver import drive, installed


@pytest.fixture(scope="session")
def backend():
    return installed().backends["cpu"]


@pytest.fixture(scope="session")
def on_cpu(backend):
    """on_cpu(graphs, threads=, isa=, **options of make_program) opens a driver."""

    def on_cpu(graphs, threads=1, isa="auto", **options):
        settings = installed().settings(threads=threads, cpu_isa=isa)
        return drive(backend, graphs, settings=settings, **options)

    return on_cpu
