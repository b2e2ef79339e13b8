"""`bee plugins`: what is installed, and which feature runs on which backend."""

from __future__ import annotations

from ..contracts.commands import Command
from ..contracts.options import Settings
from ..plugins.matrix import feature_matrix
from ..plugins.registry import Plugin, Registry
from . import terminal


def run(settings: Settings) -> int:
    registry = Registry.discover()
    probes = {name: each.probe(registry.settings()) for name, each in registry.backends.items()}
    installed = [
        plugin for plugin in registry.plugins if plugin.version != "built in" or plugin.fault
    ]
    matrix = feature_matrix(registry)
    if settings["json"]:
        terminal.print_json(
            {
                "plugins": [
                    {"name": p.name, "version": p.version, "offers": p.offers, "fault": p.fault}
                    for p in installed
                ],
                "backends": {
                    name: {"available": probe.available, "description": probe.description}
                    for name, probe in probes.items()
                },
                "matrix": matrix,
                "architectures": list(registry.architectures),
                "controllers": list(registry.controllers),
            }
        )
        return 0
    rows = [[plugin.name, plugin.version, _offers(plugin)] for plugin in installed]
    terminal.print_table(["plugin", "version", "offers"], rows or [["none is installed", "", ""]])
    print()
    states = [[name, "yes" if p.available else "no", p.description] for name, p in probes.items()]
    terminal.print_table(["backend", "available", ""], states)
    print()
    cells = [[feature, *support.values()] for feature, support in matrix.items()]
    terminal.print_table(["feature", *registry.backends], cells)
    print(f"\nArchitectures: {', '.join(registry.architectures)}")
    print(f"Controllers: {', '.join(registry.controllers)}")
    return 0


def _offers(plugin: Plugin) -> str:
    if plugin.fault:
        return f"skipped: {plugin.fault}"
    named = {
        table: keys for table, keys in plugin.offers.items() if table not in ("options", "kernels")
    }
    return "; ".join(f"{table}: {', '.join(keys)}" for table, keys in named.items()) or "kernels"


COMMAND = Command(
    "plugins",
    "List what is installed, and what runs on each backend",
    run,
    options=(terminal.JSON,),
)
