"""The tools that a conversation has come to have, under the names by which the model knows them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tokenloom_proto.errors import InvalidRequest
from tokenloom_router.dialects.common.fields import JsonObject
from tokenloom_router.dialects.openai.tools import MAX_TOOLS, CustomTool, FunctionTool
from tokenloom_router.dialects.responses.built_in_tools import BUILT_INS
from tokenloom_router.dialects.responses.tools import (
    BuiltInTool,
    Choosing,
    CustomOffer,
    FunctionOffer,
    Namespace,
    Tool,
    ToolPointer,
    ToolSubset,
    ToolUpdate,
)
from tokenloom_router.workers import giving_way

DEFAULT_NAMESPACE = "functions"  # where OpenAI puts the tools that have none, so it is not part of a name
MAX_KNOWN_TOOLS = 4 * MAX_TOOLS  # deferred and removed ones included


class Address(NamedTuple):
    """How the client knows a tool."""

    name: str
    namespace: str | None = None
    is_built_in: bool = False  # then its name is its type

    @property
    def plain_name(self) -> str:
        """The model's name for it, unless another tool has that."""
        if self.namespace in (None, DEFAULT_NAMESPACE):
            return self.name
        return f"{self.namespace.removesuffix('__')}__{self.name}"


@dataclass
class _Known:
    name: str  # for the model
    tool: FunctionTool | CustomTool
    is_deferred: bool = False
    is_removed: bool = False


class Toolbox:
    """Holds the tools that the client runs. Hosted ones are left out, so the model never calls them.

    Chat has no namespaces, so each tool gets one name. A tool keeps the name that it got first, whatever comes later.
    """

    def __init__(self, tools: Iterable[Tool]) -> None:
        self._known: dict[Address, _Known] = {}
        self._addresses: dict[str, Address] = {}  # by the model's name
        self._members = defaultdict[str | None, list[Address]](list)  # of each namespace
        self._namesakes = defaultdict[str, list[Address]](list)  # tools of namespaces, by name and by namespace.name
        self._namespace_descriptions: dict[str | None, str] = {}
        self.add(tools, may_defer=True)

    def add(self, tools: Iterable[Tool], may_defer: bool = False) -> None:
        for tool in giving_way(tools):
            if isinstance(tool, Namespace):
                self._namespace_descriptions[tool.name] = tool.description or ""
                for member in tool.tools:
                    self._add_offer(member, tool.name, may_defer)
            elif isinstance(tool, BuiltInTool):
                self._define(Address(tool.type, is_built_in=True), _as_function(tool), is_deferred=False)
            else:
                self._add_offer(tool, None, may_defer)

    def update(self, update: ToolUpdate) -> None:
        removed = self._known.values() if update.replace is not None else self._find_all(update.remove)
        for known in removed:
            known.is_removed = True
        entries = [*(update.replace or []), *update.add]
        self.add(entry.definition for entry in entries if entry.definition)
        for known in self._find_all(entry.reference for entry in entries if entry.reference):
            known.is_removed = False

    def name_of(self, address: Address) -> str:
        """Returns the model's name for a tool. A history may have calls of tools that are no longer offered."""
        known = self._known.get(address)
        return known.name if known else address.plain_name

    def names_within(self, tools: Iterable[Tool]) -> Iterator[str]:
        for tool in tools:
            namespace = tool.name if isinstance(tool, Namespace) else None
            for member in tool.tools if isinstance(tool, Namespace) else [tool]:
                if isinstance(member, FunctionOffer | CustomOffer):
                    yield self.name_of(Address(member.name, namespace))

    def address_of(self, name: str) -> Address:
        return self._addresses.get(name, Address(name))

    def as_chat(self, choice: Choosing) -> JsonObject:
        """Returns the `tools` and the `tool_choice` of a chat body."""
        chosen = self._chosen(choice)
        can_search = Address("tool_search", is_built_in=True) in self._known
        chosen_names = {known.name for known in chosen}
        tools = []
        undescribed = dict(self._namespace_descriptions)
        for address, known in self._known.items():
            is_hidden = known.is_deferred and can_search and known.name not in chosen_names
            if not is_hidden and not known.is_removed:
                tools.append(_chat_tool(known, address.namespace, undescribed.pop(address.namespace, "")))
        if choice == "required" and not tools:
            raise InvalidRequest("needs `tools` that the client runs: this server runs none itself", "tool_choice")
        return {"tools": tools, "tool_choice": _chat_choice(choice, chosen)}

    def _add_offer(self, tool: object, namespace: str | None, may_defer: bool) -> None:
        if not isinstance(tool, FunctionOffer | CustomOffer):
            return
        if tool.allowed_callers and "direct" not in tool.allowed_callers:  # only a hosted program may call it
            return
        self._define(Address(tool.name, namespace), tool, is_deferred=may_defer and bool(tool.defer_loading))

    def _define(self, address: Address, tool: FunctionTool | CustomTool, is_deferred: bool) -> None:
        name = self._known[address].name if address in self._known else self._register(address)
        self._known[address] = _Known(name, tool, is_deferred)

    def _register(self, address: Address) -> str:
        """Notes a new tool, and returns a name for it that no other has."""
        if len(self._known) == MAX_KNOWN_TOOLS:
            raise InvalidRequest(f"may have {MAX_KNOWN_TOOLS} tools, with those of namespaces and of `input`", "tools")
        name = address.plain_name
        while name in self._addresses:
            name += "_"
        self._addresses[name] = address
        if address.namespace:
            self._members[address.namespace].append(address)
            self._namesakes[address.name].append(address)
            self._namesakes[f"{address.namespace}.{address.name}"].append(address)
        return name

    def _chosen(self, choice: Choosing) -> list[_Known]:
        """Returns the tools that `tool_choice` names."""
        if isinstance(choice, str):
            return []
        pointers = choice.tools if isinstance(choice, ToolSubset) else [choice]
        chosen: dict[str, _Known] = {}
        for pointer in giving_way(pointers):
            found = [known for known in self._find(pointer) if not known.is_removed]
            if not found and pointer.type in ("function", "custom", "namespace"):
                raise InvalidRequest(f"names `{pointer.name}`, which is not in `tools`", "tool_choice")
            chosen |= {known.name: known for known in found}
        is_forced = not isinstance(choice, ToolSubset) or choice.mode == "required"
        if is_forced and not chosen:
            kind = f"`{pointers[0].type}`" if pointers else "a tool"
            problem = f"forces {kind}, but only a tool in `tools` that the client runs can be called here"
            raise InvalidRequest(problem, "tool_choice")
        return list(chosen.values())

    def _find_all(self, pointers: Iterable[ToolPointer]) -> Iterator[_Known]:
        for pointer in giving_way(pointers):
            yield from self._find(pointer)

    def _find(self, pointer: ToolPointer) -> list[_Known]:
        """A pointer need not give a namespace. It then means the tool that has none, or else any of that name."""
        if pointer.type == "namespace":
            return [self._known[address] for address in self._members.get(pointer.name, [])]
        if pointer.type in ("function", "custom"):
            address = Address(pointer.name or "", pointer.namespace)
        else:
            address = Address(pointer.type, is_built_in=True)
        if address in self._known:
            return [self._known[address]]
        if address.namespace or address.is_built_in:
            return []
        return [self._known[other] for other in self._namesakes.get(address.name, [])]


def _as_function(tool: BuiltInTool) -> FunctionTool:
    built_in = BUILT_INS[tool.type]
    description = tool.description or built_in.description
    parameters = tool.parameters if tool.type == "tool_search" and tool.parameters else built_in.parameters
    return FunctionTool(name=tool.type, description=description, parameters=parameters)


def _chat_tool(known: _Known, namespace: str | None, namespace_description: str) -> JsonObject:
    """A namespace's description may be long, so only the first of its tools has it."""
    changes = {"name": known.name}
    if namespace_description:
        about = f"About all the tools of {namespace}: {namespace_description}"
        changes["description"] = f"{known.tool.description or ''}\n\n{about}".lstrip()
    kind = _chat_type(known)
    return {"type": kind, kind: known.tool.model_copy(update=changes)}


def _chat_choice(choice: Choosing, chosen: list[_Known]) -> str | JsonObject:
    if isinstance(choice, str):
        return choice
    if not chosen:
        return "none"
    pointers = [{"type": _chat_type(known), _chat_type(known): {"name": known.name}} for known in chosen]
    if isinstance(choice, ToolPointer) and len(pointers) == 1:
        return pointers[0]
    mode = choice.mode if isinstance(choice, ToolSubset) else "required"
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": pointers}}


def _chat_type(known: _Known) -> str:
    return "custom" if isinstance(known.tool, CustomTool) else "function"
