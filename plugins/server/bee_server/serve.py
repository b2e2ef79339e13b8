"""Starting and stopping. The engine has the calling thread, and HTTP has another."""

from __future__ import annotations

import ipaddress
import logging
import signal
import socket
import threading

import uvicorn

from bee_core import ConfigError, Engine
from bee_core.contracts.options import Settings
from bee_core.logs import get_logger
from bee_core.plugins.registry import Registry

from .app import App
from .images import Images
from .service import Service
from .web.access import Access

log = get_logger("server")

DEFAULT_PARALLEL = 4
IDLE_CONNECTION_SECONDS = 75  # Longer than clients keep one, so none is closed as it is reused.
STACK_BYTES = 128 << 20  # llguidance compiles by recursion. Only what is touched costs memory.


def run(settings: Settings) -> int:
    web_log = logging.getLogger("uvicorn")
    web_log.parent = logging.getLogger("bee")
    server = Server(settings, Registry.discover())

    def on_signal(number: int, frame: object) -> None:
        if not server.ready.is_set() or server.draining:
            raise KeyboardInterrupt
        log.info("Finishing the replies in hand. Signal again to stop at once.")
        server.drain()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    server.run()
    return 0


class Server:
    """It takes its port at once, so that a clash or a bad flag shows before the model loads."""

    def __init__(self, settings: Settings, registry: Registry) -> None:
        if settings["parallel"] == -1:
            settings = settings.replace(parallel=DEFAULT_PARALLEL)
        access = Access(settings)
        self.app = App(settings, access)
        self.ready = threading.Event()
        self._settings = settings
        self._registry = registry
        self._images = Images(settings)
        self._http = uvicorn.Server(_http_config(self.app, settings))
        self._socket = _listen(settings["host"], settings["port"])
        self._stopped = threading.Event()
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
        threading.stack_size(STACK_BYTES)
        threading.Thread(target=self._serve_http, name="bee-http", daemon=True).start()
        try:
            with Engine(self._settings, self._registry) as engine:
                self.app.service = Service(engine, self._registry, self._images)
                self.ready.set()
                log.info(f"Listening on {self.url}")
                self.app.service.run(until=self._stopped)
        finally:
            self._http.should_exit = self._http.force_exit = True
            self._stopped.wait(1)

    def drain(self) -> None:
        """Take no more connections, and stop once the replies in hand are done."""
        self._http.should_exit = True

    def _serve_http(self) -> None:
        try:
            self._http.run([self._socket])
        finally:
            self._socket.close()
            self._stopped.set()


def _http_config(app: App, settings: Settings) -> uvicorn.Config:
    key, certificate = settings["ssl_key_file"], settings["ssl_cert_file"]
    if key and not certificate:
        raise ConfigError("--ssl-key-file needs its certificate. Add --ssl-cert-file.")
    config = uvicorn.Config(
        app.asgi(),
        interface="asgi3",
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


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except (OSError, TypeError, ValueError) as fault:
        reason = str(getattr(fault, "strerror", None) or fault).partition(" (while")[0]
        raise ConfigError(
            f"Cannot listen on {host}:{port}: {reason}. Change --host or --port."
        ) from None
    # Connections inherit this. Without it, a small write waits 40 ms for the last one's receipt.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
