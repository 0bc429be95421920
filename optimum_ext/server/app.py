"""The FastAPI application: health, metrics and the list of models, and the way to the model's own route."""

import asyncio
import time

import prometheus_client
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from ..errors import OptimumExtError
from . import forms, openapi
from .config import ServeConfig
from .metrics import Metrics
from .model_route import Endpoint, ModelRoute
from .protocol import ApiError, ModelRequest, check_model

MODEL_PATHS = (
    "/v1/chat/completions",
    "/v1/completions",
    "/tokenize",
    "/v1/embeddings",
    "/v1/images/generations",
    "/v1/images/edits",
)


class Routes:
    def __init__(self, config: ServeConfig, metrics: Metrics) -> None:
        self.config = config
        self.metrics = metrics
        self.started = int(time.time())
        self.route: ModelRoute | None = None  # once the model is warm
        self.app = FastAPI(openapi_url=None, redirect_slashes=False)
        self.app.api_route("/health", methods=["GET", "HEAD"])(self.health)
        self.app.get("/metrics")(self.show_metrics)
        self.app.get("/openapi.json")(self.describe)
        self.app.get("/v1/models")(self.list_models)
        self.app.get("/v1/models/{name:path}")(self.show_model)
        for path in MODEL_PATHS:
            self.app.post(path)(self.run_model)
        for exception_class in (OptimumExtError, HTTPException, Exception):
            self.app.add_exception_handler(exception_class, _error_response)

    def _ready_route(self) -> ModelRoute:
        if self.route is None:
            raise ApiError("The model is loading or warming up.", status=503)
        return self.route

    async def health(self) -> dict[str, str]:
        if self._ready_route().dispatcher.failure:
            raise ApiError("The engine has failed.", status=503)
        return {"status": "ready"}

    async def show_metrics(self) -> Response:
        text = prometheus_client.generate_latest(self.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def describe(self) -> dict[str, object]:
        return openapi.describe(self._ready_route().endpoints)

    async def list_models(self) -> dict[str, object]:
        return {"object": "list", "data": [await self.show_model(name) for name in self.config.model_names]}

    async def show_model(self, name: str) -> dict[str, object]:
        check_model(name, self.config.model_names)
        entry: dict[str, object] = {"id": name, "object": "model", "created": self.started, "owned_by": "optimum-ext"}
        if name in self.config.adapters:
            entry["parent"] = self.config.model_name
        return entry

    async def run_model(self, request: Request) -> Response:
        endpoints = self._ready_route().endpoints
        if (endpoint := endpoints.get(request.scope["path"])) is None:
            raise ApiError(f"{self.config.model_name} serves only {', '.join(endpoints)}.", "model")
        body = await _parse_body(request, endpoint)
        check_model(body.model, self.config.model_names)
        request.state.logged["model"] = body.model or self.config.model_name
        return await endpoint.answer(request, body)


async def _parse_body(request: Request, endpoint: Endpoint) -> ModelRequest:
    data = request.scope["state"].pop("body")
    if not endpoint.takes_form:
        return endpoint.body.parse(data)
    parts = await asyncio.to_thread(forms.parts_of, data, request.headers.get("content-type", ""))
    return endpoint.body.parse_form(parts)


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(f"{error.detail}: {request.method} {request.scope['path'][:100]}.", status=error.status_code)
    return ApiError.of(error).response()
