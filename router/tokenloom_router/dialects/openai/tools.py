"""Tools in OpenAI's form."""

from collections import Counter
from typing import Annotated, Any

from pydantic import AfterValidator, AliasChoices, BaseModel, BeforeValidator, Field

from tokenloom_router.dialects.common.fields import JsonObject, Many, T

MAX_TOOLS = 1024
LENIENT = {"lenient": True, "coerce_one_of": True}  # llguidance then passes over the keywords that it lacks
# With any of these, a schema may allow properties that it does not list.
_OPEN_KEYWORDS = {"$ref", "allOf", "anyOf", "oneOf", "patternProperties", "minProperties"}


def _check_object(schema: JsonObject) -> JsonObject:
    if schema.get("type", "object") != "object":
        raise ValueError("its type must be object")
    return schema


def _check_names(tools: list[Any]) -> list[Any]:
    for name, count in Counter(tool.name for tool in tools).items():
        if count > 1:
            raise ValueError(f"{count} are named {name}")
    return tools


def only_type(kind: str) -> BeforeValidator:
    """Refuses tools of any other type. Those are run by their vendor's servers, or take something other than JSON."""

    def check(tool: object) -> object:
        if isinstance(tool, dict) and tool.get("type") not in (None, kind):
            raise ValueError(f"a tool of type {str(tool['type'])[:50]} is not supported")
        return tool

    return BeforeValidator(check)


ToolName = Annotated[str, Field(pattern=r"^[\w.:/-]+$", max_length=256)]
ToolSchema = Annotated[JsonObject, AfterValidator(_check_object)]
Tools = Annotated[Many[T], Field(max_length=MAX_TOOLS), AfterValidator(_check_names)]


class FunctionTool(BaseModel):
    name: ToolName
    description: str | None = None
    # TGI's clients call these `arguments`.
    parameters: ToolSchema | None = Field(None, validation_alias=AliasChoices("parameters", "arguments"))
    strict: bool | None = None

    def for_template(self) -> JsonObject:
        function = {"name": self.name, "description": self.description or "", "parameters": self._schema}
        return {"type": "function", "function": function}

    def enforced_schema(self) -> JsonObject:
        """Returns the schema that the grammar holds this tool's arguments to."""
        schema = {"type": "object", **self._schema, "x-guidance": {} if self.strict else LENIENT}
        if _lists_all_its_properties(schema):
            schema.setdefault("additionalProperties", False)  # a function has no use for made-up arguments
        return schema

    @property
    def _schema(self) -> JsonObject:
        return self.parameters or {"type": "object", "properties": {}}


def _lists_all_its_properties(schema: JsonObject) -> bool:
    listed = schema.get("properties")
    required = schema.get("required", [])
    if schema.keys() & _OPEN_KEYWORDS or not isinstance(listed, dict) or not isinstance(required, list):
        return False
    return all(str(name) in listed for name in required)


class ChatTool(BaseModel):
    function: FunctionTool

    @property
    def name(self) -> str:
        return self.function.name


class ToolReference(BaseModel):
    name: str


class NamedTool(BaseModel):
    function: ToolReference
