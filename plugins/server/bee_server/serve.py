"""Starting and stopping. HTTP and the engine have a thread each, and the caller watches them."""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import logging
import os
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractAsyncContextManager
from pathlib import Path

import uvicorn

from bee_core import BeeError, ConfigError, Engine
from bee_core.contracts.options import Settings
from bee_core.contracts.serving import AsgiApp
from bee_core.logs import get_logger
from bee_core.plugins.registry import Registry

from .app import App
from .images import Images
from .service import Service
from .web.access import Access
from .web.connections import Connections, Listener, raise_descriptor_limit

log = get_logger("server")

DEFAULT_PARALLEL = 4
IDLE_CONNECTION_SECONDS = 75  # Longer than clients keep one, so none is closed as it is reused.
STACK_BYTES = 128 << 20  # llguidance compiles by recursion. Only what is touched costs memory.
# How long a thread that wants the interpreter waits for it. The engine does so often in a step.
SWITCH_SECONDS = 0.001
LEAST_LAST_STEP_SECONDS = 3


class HungStepError(BeeError):
    """The engine could not be stopped, so it has not been closed."""


def run(settings: Settings) -> int:
    web_log = logging.getLogger("uvicorn")
    web_log.parent = logging.getLogger("bee")
    raise_descriptor_limit()
    sys.setswitchinterval(SWITCH_SECONDS)
    server = Server(settings.with_defaults(spec_type=("auto",)), Registry.discover())

    def on_signal(number: int, frame: object) -> None:
        if not server.ready.is_set() or server.draining:
            raise KeyboardInterrupt
        log.info("Finishing the replies in hand. Signal again to stop at once.")
        server.drain()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    try:
        server.run()
    except HungStepError as fault:
        log.error(str(fault))
        os._exit(1)  # An orderly exit would wait for the step, or free the memory under it.
    return 0


class Server:
    """It takes its port at once, so that a clash or a bad flag shows before the model loads."""

    def __init__(self, settings: Settings, registry: Registry) -> None:
        settings = settings.replace(serve=True)  # As `bee plan --serve`, for the memory plan.
        if settings["parallel"] == -1:
            settings = settings.replace(parallel=DEFAULT_PARALLEL)
        access = Access(settings)
        self.app = App(settings, access)
        self.ready = threading.Event()
        self._settings = settings
        self._registry = registry
        self._images = Images(settings)
        extensions = registry.extensions.values()
        self._stand_in = next(filter(None, (each.stand_in(settings) for each in extensions)), None)
        connections = Connections()
        asgi = connections.watching(self.app.asgi(extensions))
        self._http = uvicorn.Server(_http_config(asgi, settings))
        self._socket = _listen(settings["host"], settings["port"], connections)
        self._stopped = threading.Event()
        if self._socket.family == socket.AF_UNIX:
            self.url = f"unix:{settings['host']}"
            return
        address, port = self._socket.getsockname()[:2]
        scheme = "https" if settings["ssl_cert_file"] else "http"
        host = f"[{address}]" if ":" in address else address
        self.url = f"{scheme}://{host}:{port}{self.app.prefix}"
        if not ipaddress.ip_address(address).is_loopback and not access.needs_key:
            log.warning("Anyone who can reach this machine can use the server. Set --api-key.")

    @property
    def draining(self) -> bool:
        return self._http.should_exit

    def run(self) -> None:
        """Load the model, and serve until `drain` has had its effect."""
        if self._stand_in:
            return self._run_with(self._stand_in)
        threading.stack_size(STACK_BYTES)
        threading.Thread(target=self._serve_http, name="bee-http", daemon=True).start()
        try:
            self._serve(Engine(self._settings, self._registry))
        finally:
            self._http.should_exit = self._http.force_exit = True
            self._stopped.wait(1)

    def drain(self) -> None:
        """Take no more connections, and stop once the replies in hand are done."""
        self._http.should_exit = True

    def _serve(self, engine: Engine) -> None:
        """Steps have a thread of their own, since one that hangs would keep signals from this."""
        stop, patience, steps = threading.Event(), LEAST_LAST_STEP_SECONDS, []
        try:
            self.app.service = service = Service(engine, self._registry, self._images)
            steps.append(ThreadPoolExecutor(1, "bee-engine").submit(service.run, stop))
            self.ready.set()
            log.info(f"Listening on {self.url}")
            while not self._stopped.wait(0.2) and not steps[0].done():
                service.log_health()
            patience = max(patience, self._settings["drain_timeout"])
        finally:
            stop.set()
            with contextlib.suppress(KeyboardInterrupt):
                wait(steps, patience)
            if not all(each.done() for each in steps):
                raise HungStepError("A step of the engine has not ended. Leaving without it.")
            engine.close()
        steps[0].result()

    def _run_with(self, stand_in: AbstractAsyncContextManager[AsgiApp]) -> None:
        async def serve() -> None:
            async with stand_in as self.app.stand_in:
                self.ready.set()
                log.info(f"Listening on {self.url}")
                await self._http.serve([self._socket])

        # On the main thread, uvicorn would take over the signals.
        with self._socket, ThreadPoolExecutor(1, "bee-http") as thread:
            try:
                thread.submit(asyncio.run, serve()).result()
            finally:
                self._http.should_exit = self._http.force_exit = True

    def _serve_http(self) -> None:
        try:
            self._http.run([self._socket])
        finally:
            self._socket.close()
            self._stopped.set()


def _http_config(app: AsgiApp, settings: Settings) -> uvicorn.Config:
    key, certificate = settings["ssl_key_file"], settings["ssl_cert_file"]
    if key and not certificate:
        raise ConfigError("--ssl-key-file needs its certificate. Add --ssl-cert-file.")
    config = uvicorn.Config(
        app,
        interface="asgi3",
        loop="asyncio",  # Another would go round `Listener.accept`.
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=IDLE_CONNECTION_SECONDS,
        timeout_graceful_shutdown=settings["drain_timeout"],
        ssl_keyfile=key,
        ssl_certfile=certificate,
    )
    try:
        config.load()
    except OSError as fault:
        raise ConfigError(
            f"Cannot set up HTTPS: {fault.strerror}. Check --ssl-key-file and --ssl-cert-file."
        ) from None
    return config


def _listen(host: str, port: int, connections: Connections) -> socket.socket:
    try:
        if host.endswith(".sock"):
            if Path(host).is_socket():  # An earlier server left it.
                Path(host).unlink()
            return socket.create_server(host, family=socket.AF_UNIX, backlog=1024)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except (OSError, TypeError, ValueError) as fault:
        reason = str(getattr(fault, "strerror", None) or fault).partition(" (while")[0]
        raise ConfigError(
            f"Cannot listen on {host}:{port}: {reason}. Change --host or --port."
        ) from None
    # Connections inherit this. Without it, a small write waits 40 ms for the last one's receipt.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Listener(listener, connections)
