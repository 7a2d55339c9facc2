"""The OpenAPI document.

Routes read their own bodies, to bound them and to parse large ones off the event loop. So FastAPI
does not know their shapes, and they are added here.
"""

from collections.abc import Sequence
from typing import Any

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema

from router.api.schema import Fields
from router.http.access import OPEN_PATHS
from router.http.field_descriptions import describe_fields

_REFERENCE = "#/components/schemas/{model}"
STREAMED: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "The reply, or with `stream` its chunks as server-sent events.",
        "content": {"text/event-stream": {}},
    }
}
PLAIN_TEXT: dict[int | str, dict[str, Any]] = {200: {"content": {"text/plain": {}}}}


def errors(shape: type) -> dict[int | str, dict[str, Any]]:
    return {
        "4XX": {"model": shape, "description": "The request was refused."},
        "5XX": {"model": shape, "description": "The request could not be served."},
    }


def takes(*shapes: type[Fields], example: dict[str, Any]) -> dict[str, Any]:
    """The `openapi_extra` of a route whose body has one of these shapes."""
    options = [{"$ref": _REFERENCE.format(model=shape.__name__)} for shape in shapes]
    schema = options[0] if len(options) == 1 else {"anyOf": options}
    content = {"application/json": {"schema": schema, "example": example}}
    return {"requestBody": {"required": True, "content": content}}


def complete_document(app: FastAPI, shapes: Sequence[type[Fields]]) -> None:
    """Adds the bodies' shapes and the API key to the document when it is first asked for."""
    generate = app.openapi

    def document() -> dict[str, Any]:
        if app.openapi_schema:
            return app.openapi_schema
        found = generate()
        _, bodies = models_json_schema([(s, "validation") for s in shapes], ref_template=_REFERENCE)
        describe_fields(bodies["$defs"])
        found["components"]["schemas"] |= bodies["$defs"]
        found["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        for path, operations in found["paths"].items():
            for operation in operations.values() if path not in OPEN_PATHS else ():
                operation["security"] = [{"key": []}, {}]  # needed only under --api-key
        return found

    app.openapi = document  # type: ignore[method-assign]
