"""Run the server: listen, load the model, warm it up, serve, and finish the open requests."""

import ipaddress
import signal
import socket
import threading
from collections.abc import Callable
from typing import Any

import transformers
import uvicorn

from .. import api, models
from ..errors import OptimumExtError, warn
from ..loading import from_pretrained, pipeline_checkpoint
from ..loading.device_config import OptimizeOptions
from ..parallel import world
from ..quantization.config import find as find_fp8_config
from ..reporting import Report
from . import chat, embeddings, images
from .app import Routes
from .config import ServeConfig
from .connections import WatchedConnection
from .dispatch import Dispatcher, Item, Result
from .metrics import Metrics
from .middleware import RequestGuard
from .model_route import Service

_MAX_GRAPHS = 1024  # so that warming up evicts none
_CLOSE_SECONDS = 5  # for open requests to get their errors
_CHAT_FLAGS = ("max_model_len", "kv_cache_bytes", "processor_kwargs", "fps", "max_frames")
_IMAGE_FLAGS = (
    "image_sizes",
    "num_inference_steps",
    "guidance_scale",
    "true_cfg_scale",
    "step_cache",
    "variant",
    "single_file_config",
)


def _bind(config: ServeConfig) -> socket.socket:
    """Open the listening socket. An address other than loopback needs an API key, or --no_api_key."""
    try:
        family, *_, address = socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM)[0]
        if not (ipaddress.ip_address(address[0]).is_loopback or config.api_key or config.no_api_key):
            raise OptimumExtError(f"Other machines could reach {config.host}. Give --api_key, or else --no_api_key.")
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise OptimumExtError(f"Cannot listen on {config.host}, port {config.port}: {error.strerror}.") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it; a token must not wait
    return listener


class HttpServer:
    """Rank 0's HTTP server, on a thread of its own. It answers 503 until `open` gives it a model."""

    def __init__(self, config: ServeConfig) -> None:
        self.config = config
        self.metrics = Metrics()
        self.socket = _bind(config)
        host, port = self.socket.getsockname()[:2]
        if ":" in host:  # IPv6
            host = f"[{host}]"
        self.url = f"http://{host}:{port}/v1"
        self.routes = Routes(config, self.metrics)
        self.guard = RequestGuard(self.routes.app, config, self.metrics)
        self.http = uvicorn.Server(
            uvicorn.Config(self.guard, http=WatchedConnection, log_level="warning", lifespan="off", ws="none")
        )
        self.thread = threading.Thread(target=self._serve, name="optimum-ext-http", daemon=True)
        self.thread.start()

    def _serve(self) -> None:
        try:
            self.http.run([self.socket])
        finally:
            self._stop_dispatcher()

    def _stop_dispatcher(self) -> None:
        if route := self.routes.route:
            route.dispatcher.stop()

    def open(self, service: Service[Item, Result], dispatcher: Dispatcher[Item, Result]) -> None:
        """Start to take requests for the model."""
        self.metrics.watch(service.worker)
        self.guard.max_batch_size = max(self.guard.max_batch_size, service.worker.max_batch_size)
        self.routes.route = service.make_route(self.config, dispatcher, self.metrics)

    def shut_down_gracefully(self, *_: object) -> None:
        """Take no more requests, and stop the dispatcher once the open ones are answered or their time is up."""
        self.http.should_exit = True
        timer = threading.Timer(self.config.shutdown_timeout, self._stop_dispatcher)
        timer.daemon = True
        timer.start()
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # so that Ctrl-C cuts the wait short

    def close(self) -> None:
        self.http.should_exit = True
        self.thread.join(_CLOSE_SECONDS)
        # FastAPI caches its endpoints for the life of the process, and the model must not stay with them.
        self.routes.route = None
        self.metrics.unwatch()


def _load(config: ServeConfig, options: OptimizeOptions) -> Service[Any, Any]:
    """Load the checkpoint for the route that suits it: images, embeddings or chat."""
    name = config.model_name_or_path
    load: Callable[[ServeConfig, OptimizeOptions], Service[Any, Any]]
    unused: tuple[str, ...]
    if pipeline_checkpoint.is_pipeline(name, config.token):
        load, unused = images.load, _CHAT_FLAGS
    elif from_pretrained.pretrained(transformers.AutoConfig, name, token=config.token).model_type in models.TEXT_TOWERS:
        load, unused = embeddings.load, _CHAT_FLAGS + _IMAGE_FLAGS
    else:
        load, unused = chat.load, _IMAGE_FLAGS
    if load is not chat.load and (config.max_drafts or config.adapters):
        raise OptimumExtError(
            f"{'Drafts' if config.max_drafts else '--lora_modules'} are for chat models, and {name} is not one."
        )
    if given := [f"--{flag}" for flag in unused if getattr(config, flag) not in (None, [], {})]:
        warn(f"{name} has no use for {', '.join(given)}.")
    return load(config, options)


def run(config: ServeConfig, on_ready: Callable[[Report, str], None]) -> None:
    """Serve until a signal comes. Once the model is warm, rank 0 calls `on_ready` with its report and the URL."""
    options: OptimizeOptions = {**config.optimize_options(), "tensor_parallel": True, "max_graphs": _MAX_GRAPHS}
    if (fp8 := find_fp8_config(None)) and fp8.measuring:
        raise OptimumExtError(f"{fp8.path} is for measuring. Measure with another command, and serve with QUANTIZE.")
    http_server = HttpServer(config) if world.rank() == 0 else None
    try:
        service = _load(config, options)
        service.worker.warm_up()
        dispatcher = Dispatcher(service.worker)
        report = api.report(service.worker.model)
        for number in (signal.SIGTERM, signal.SIGINT):
            # The other ranks stop when rank 0 tells them to.
            signal.signal(number, http_server.shut_down_gracefully if http_server else signal.SIG_IGN)
        if http_server:
            http_server.open(service, dispatcher)
            on_ready(report, http_server.url)
        dispatcher.run()
    finally:
        if http_server:
            http_server.close()
