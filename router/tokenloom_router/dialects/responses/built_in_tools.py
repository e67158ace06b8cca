"""OpenAI's built-in tools that the client runs. Its models know them by heart, so ours get each as a function."""

from dataclasses import dataclass

from tokenloom_router.dialects.common.fields import JsonObject


@dataclass(frozen=True)
class BuiltIn:
    """How one such tool is described to the model, and how a call of it becomes an item."""

    description: str
    parameters: JsonObject
    id_prefix: str
    field: str  # of a call's item; it has the function's arguments
    fixed_arguments: JsonObject  # that the item must have, and the model need not write
    fixed_fields: JsonObject  # the same, for the item itself

    def item_fields(self, arguments: JsonObject) -> JsonObject:
        return self.fixed_fields | {self.field: self.fixed_arguments | arguments}

    def arguments_of(self, written: object) -> object:
        """Takes the value of an item's `field`, and returns the arguments that the model wrote for it."""
        if not isinstance(written, dict):
            return written
        fixed = self.fixed_arguments
        return {name: value for name, value in written.items() if value is not None and value != fixed.get(name)}


def _object(required: list[str], **properties: JsonObject) -> JsonObject:
    return {"type": "object", "properties": properties, "required": required}


_TEXT = {"type": "string"}
_TEXTS = {"type": "array", "items": _TEXT, "minItems": 1}
_TIMEOUT = {"type": "integer", "minimum": 1, "description": "Milliseconds after which it is stopped."}

# By the tool's type, which is also the function's name. A call's item has that type with "_call" added.
BUILT_INS = {
    "shell": BuiltIn(
        description="Runs shell commands on the user's machine, one after another, and returns their output.",
        parameters=_object(["commands"], commands=_TEXTS, timeout_ms=_TIMEOUT),
        id_prefix="sh_",
        field="action",
        fixed_arguments={},
        fixed_fields={},
    ),
    "local_shell": BuiltIn(
        description="Runs a program on the user's machine, and returns its output. "
        '`command` is the program and its arguments, such as ["bash", "-c", "ls"].',
        parameters=_object(["command"], command=_TEXTS, working_directory=_TEXT, timeout_ms=_TIMEOUT),
        id_prefix="lsh_",
        field="action",
        fixed_arguments={"type": "exec", "env": {}},
        fixed_fields={},
    ),
    "apply_patch": BuiltIn(
        description="Creates, updates or deletes one file. To create one, `diff` is its lines, each with + before it. "
        "To update one, `diff` is hunks that begin with a line @@, in which each line has a space (kept), "
        "- (removed) or + (added) before it. To delete one, `diff` is empty.",
        parameters=_object(
            ["type", "path", "diff"],
            type={"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
            path=_TEXT,
            diff=_TEXT,
        ),
        id_prefix="apc_",
        field="operation",
        fixed_arguments={},
        fixed_fields={},
    ),
    "tool_search": BuiltIn(
        description="Finds further tools, which can then be called.",
        parameters=_object(["query"], query=_TEXT),
        id_prefix="tsc_",
        field="arguments",
        fixed_arguments={},
        fixed_fields={"execution": "client"},
    ),
}
