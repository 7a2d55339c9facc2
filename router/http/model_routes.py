"""The routes that list what is served, and those that load and unload LoRA adapters."""

import time
from collections.abc import Sequence
from itertools import groupby
from typing import ClassVar

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field

from octavo_core.errors import ModelNotFound, Unavailable
from router.api.schema import Fields
from router.dispatch import Dispatcher
from router.http.access import LOAD_ADAPTER_PATH, UNLOAD_ADAPTER_PATH
from router.http.openapi import PLAIN_TEXT, takes
from router.http.receiver import Receiver
from router.keys import Key, check_may_change_adapters
from router.openai import schemas
from router.routing.pool import ServedModel


class LoadAdapterRequest(Fields):
    neutral: ClassVar = {"is_3d_lora_weight": (False,)}

    lora_name: str = Field(description="The model name that requests will use.")
    lora_path: str = Field(description="A folder as the workers see it, or a hub repository.")
    load_inplace: bool = Field(False, description="Replace an adapter that has this name.")
    base_model_name: str = Field("", description="Needed only if several models take adapters.")


class UnloadAdapterRequest(Fields):
    ignored = frozenset({"lora_int_id"})

    lora_name: str = Field(description="The name that it is served under.")


ADAPTER_SHAPES = LoadAdapterRequest, UnloadAdapterRequest


def model_routes(dispatcher: Dispatcher) -> APIRouter:
    routes = APIRouter(tags=["Models"])
    started = int(time.time())

    def by_name(http: Request) -> dict[str, schemas.Model]:
        """Base models come first, since clients take the first entry for the model."""
        bases, shows_paths = dispatcher.models(), http.state.exchange.key.admin
        models = _cards(bases, started, shows_paths)
        for served in bases:
            for alias in served.model_spec.aliases:
                models.setdefault(alias, {**models[served.name], "id": alias})
        return models | _cards(dispatcher.adapters(), started, shows_paths)

    @routes.get("/v1/models")
    async def list_models(http: Request) -> schemas.ModelList:
        return {"object": "list", "data": list(by_name(http).values())}

    @routes.get("/v1/models/{model:path}")
    async def retrieve_model(model: str, http: Request) -> schemas.Model:
        if found := by_name(http).get(model):
            return found
        fleet = dispatcher.routing.fleet
        if known := fleet.catalog.find(model) or fleet.adapters.find(model):
            raise Unavailable(f"{known.name} has no replica at the moment.")
        raise ModelNotFound(f"No model is served as {model[:100]!r}.")

    return routes


def _cards(
    served: Sequence[ServedModel], created: int, shows_paths: bool
) -> dict[str, schemas.Model]:
    """During an update one name has two identities. A client can rely on what both offer."""
    cards: dict[str, schemas.Model] = {}
    for name, group in groupby(served, key=lambda each: each.name):
        entries = list(group)
        adapter = entries[0].adapter
        cards[name] = {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "octavo",
            "root": adapter.path if adapter and shows_paths else name,
            "parent": entries[0].model_spec.name if adapter else None,
            "max_model_len": min(each.model_spec.max_model_len for each in entries),
            "max_images": min(each.max_images for each in entries),
            "replicas": sum(each.replicas for each in entries),
            "task": entries[0].model_spec.task.value,
        }
    return cards


def adapter_routes(dispatcher: Dispatcher, receiver: Receiver) -> APIRouter:
    """The replies are those that vLLM's clients expect."""
    # With a class that has a media type, FastAPI would give the errors that type too.
    routes = APIRouter(tags=["Models"], default_response_class=Response, responses=PLAIN_TEXT)
    loader = dispatcher.adapter_loader

    @routes.post(
        LOAD_ADAPTER_PATH,
        openapi_extra=takes(
            LoadAdapterRequest, example={"lora_name": "sql", "lora_path": "/adapters/sql"}
        ),
    )
    async def load_lora_adapter(http: Request) -> Response:
        """Answers once every replica of the base model has it. It needs an admin's key."""
        caller = _admins_name(http)
        request, notices = await receiver.receive(http, lambda _: LoadAdapterRequest)
        await loader.load(
            request.lora_name,
            request.lora_path,
            request.base_model_name,
            inplace=request.load_inplace,
            caller=caller,
        )
        text = f"Success: LoRA adapter '{request.lora_name}' added successfully."
        return PlainTextResponse(text, headers=notices.report())

    @routes.post(
        UNLOAD_ADAPTER_PATH, openapi_extra=takes(UnloadAdapterRequest, example={"lora_name": "sql"})
    )
    async def unload_lora_adapter(http: Request) -> Response:
        """Requests that are under way finish. It needs an admin's key."""
        caller = _admins_name(http)
        request, notices = await receiver.receive(http, lambda _: UnloadAdapterRequest)
        await loader.unload(request.lora_name, caller=caller)
        text = f"Success: LoRA adapter '{request.lora_name}' removed successfully."
        return PlainTextResponse(text, headers=notices.report())

    return routes


def _admins_name(http: Request) -> str:
    """Refuses any other caller."""
    key: Key = http.state.exchange.key
    check_may_change_adapters(key, from_browser="origin" in http.headers)
    return key.name
