"""A request's tools as the model sees them: one flat list of functions."""

from dataclasses import dataclass

from octavo_core.api import checks, limits
from octavo_core.api.call import NamedTool, ToolChoice
from octavo_core.errors import InvalidRequest
from router.api.schema import JsonObject
from router.api.turns import function_tool
from router.openai.custom_tools import custom_function
from router.openai.responses.requests import (
    CustomToolSpec,
    FunctionToolSpec,
    NamespaceSpec,
    ResponsesRequest,
)


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


@dataclass(frozen=True, slots=True)
class OfferedTool:
    field: str
    spec: FunctionToolSpec | CustomToolSpec
    namespace: NamespaceSpec | None = None

    @property
    def name(self) -> str:
        return flat_name(self.namespace.name if self.namespace else None, self.spec.name)

    def definition(self) -> JsonObject:
        spec = self.spec
        about = (self.namespace.description if self.namespace else None, spec.description)
        description = "\n".join(filter(None, about)) or None
        if spec.type == "custom":
            return custom_function(self.name, description, spec.format.definition)
        return function_tool(self.name, description, spec.parameters, strict=spec.strict)


def definitions(tools: list[OfferedTool]) -> list[JsonObject]:
    """Measured one by one, since each has its own copy of its namespace's description."""
    checks.sequence("tools", tools, limits.MAX_TOOLS)
    copier = checks.JsonCopier(limits.MAX_PROMPT_CHARS)
    return [copier.object(tool.field, tool.definition()) for tool in tools]


def offered_tools(request: ResponsesRequest) -> tuple[list[OfferedTool], ToolChoice]:
    tools, choice = _flatten(request), request.tool_choice
    if isinstance(choice, str):
        return tools, choice
    if choice.type != "allowed_tools":
        return tools, NamedTool(flat_name(choice.namespace, choice.name))
    allowed = {flat_name(each.namespace, each.name) for each in choice.tools}
    if not allowed.issubset(tool.name for tool in tools):
        raise InvalidRequest("tool_choice", "allows a tool that is not among the tools")
    return [tool for tool in tools if tool.name in allowed], choice.mode


def _flatten(request: ResponsesRequest) -> list[OfferedTool]:
    tools = []
    for index, spec in enumerate(request.tools):
        if spec.type == "namespace":
            for place, inner in enumerate(spec.tools):
                tools.append(OfferedTool(f"tools[{index}].tools[{place}]", inner, spec))
        else:
            tools.append(OfferedTool(f"tools[{index}]", spec))
    return tools
