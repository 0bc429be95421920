"""The description at `/openapi.json`."""

from collections.abc import Mapping
from typing import Any

from pydantic.json_schema import models_json_schema

from .. import __version__
from . import forms
from .model_route import Endpoint

_READ_ONLY = {
    "/health": "Whether the server is ready",
    "/metrics": "Metrics for Prometheus",
    "/v1/models": "The names that a request may give as its model",
}


def describe(endpoints: Mapping[str, Endpoint]) -> dict[str, Any]:
    """Describe the routes of the model that is being served."""
    references, definitions = models_json_schema(
        [(endpoint.body, "validation") for endpoint in endpoints.values()], ref_template="#/components/schemas/{model}"
    )
    responses = {"200": {"description": "Success"}, "default": {"description": "An error, in OpenAI's format"}}
    paths: dict[str, Any] = {
        path: {"get": {"summary": summary, "responses": responses}} for path, summary in _READ_ONLY.items()
    }
    for path, endpoint in endpoints.items():
        content_type = forms.CONTENT_TYPE if endpoint.takes_form else "application/json"
        body = {"required": True, "content": {content_type: {"schema": references[endpoint.body, "validation"]}}}
        paths[path] = {"post": {"summary": endpoint.summary, "requestBody": body, "responses": responses}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "optimum-ext", "version": __version__},
        "paths": paths,
        "components": {"schemas": definitions["$defs"]},
    }
