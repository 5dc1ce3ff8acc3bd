"""Convert each provider's tool calls and declarations to OpenAI's format."""

import re
from functools import lru_cache

from trl_ext.core import Json, Row, decoded, take
from trl_ext.dialects.canonical import Tools
from trl_ext.dialects.columns.unused import BOOKKEEPING, carried
from trl_ext.errors import BadRow, from_data

CALL_ID_KEYS = ("id", "call_id", "toolUseId")
_ARGUMENT_KEYS = ("arguments", "input", "parameters", "args")
# Gemini's SDK dumps these keywords of JSON Schema under their names in Python.
_SNAKE_CASE_KEYWORD = re.compile("(any|additional|min|max|property)_(of|properties|items|length|ordering)")
_cached_decoded = lru_cache(64)(decoded)  # rows tend to share their tools


def listed_calls(calls: Json, name: str) -> list[Json]:
    calls = decoded(calls, f"the tool call in {name}")
    return [] if calls is None else list(calls) if isinstance(calls, list) else [calls]


def calls_of_message(content: Json, rest: Row, name: str) -> list[Json]:
    """Return the calls of a message whose role says that it is a call.

    The function's name may be a key of the message.
    """
    calls = listed_calls(content, name)
    if "name" not in rest or len(calls) > 1 or any(_is_whole_call(call, rest["name"]) for call in calls):
        return calls
    call = {key: rest.pop(key) for key in ("name", *_ARGUMENT_KEYS) if key in rest}
    if calls:
        call["content" if len(call) > 1 else "arguments"] = calls[0]
    call_id = take(rest, "tool_call_id", "call_id", *CALL_ID_KEYS)
    strays = {key: value for key, value in rest.items() if isinstance(value, dict) or str(value).startswith("{")}
    return [call | {"id": call_id} | (strays if len(call) == 1 else {})]  # so that `normalize_call` refuses them


def _is_whole_call(call: Json, function: Json) -> bool:
    """Return whether `call` is a whole call, as opposed to its arguments, of which one may be called "name" too."""
    if not isinstance(call, dict) or isinstance(call.get("function"), dict):
        return True
    return call.get("name") == function or ("name" in call and any(key in call for key in _ARGUMENT_KEYS))


def is_canonical_call(call: Json) -> bool:
    return (
        type(call) is dict
        and tuple(call) in (("type", "function"), ("type", "id", "function"))
        and type(function := call["function"]) is dict
        and tuple(function) == ("name", "arguments")
        and type(function["arguments"]) is dict
        and type(function["name"]) is str
        and bool(function["name"])
    )


def normalize_call(call: Json, name: str) -> tuple[Row, Row]:
    """Return the call in OpenAI's format, and its unused keys."""
    inner = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(inner, dict) or not isinstance(inner.get("name"), str) or not inner["name"]:
        raise BadRow(f"a tool call in {name} has no function name")
    outer = {} if inner is call else call
    rest = {key: value for key, value in outer.items() if key != "function"} | inner
    function = rest.pop("name")
    arguments = decoded(take(rest, *_ARGUMENT_KEYS), f"'arguments' in {name}")
    if not isinstance(arguments, dict | None):
        raise BadRow(f"'arguments' in {name} must be a JSON object, not {type(arguments).__name__}")
    if not arguments and (strays := _stray_arguments(rest, has_arguments=arguments is not None)):
        raise BadRow(
            f"a tool call in {name} has no arguments, but has {from_data(repr(strays[0]))}; put them under 'arguments'"
        )
    if inner is call and (call_id := take(rest, "call_id", *CALL_ID_KEYS)) is not None:
        outer = {"id": call_id}
    normal = {"type": "function", **outer, "function": {"name": function, "arguments": arguments or {}}}
    return normal, carried(rest, "call")


def _stray_arguments(rest: Row, *, has_arguments: bool) -> list[str]:
    return [
        key
        for key, value in rest.items()
        if key not in (*BOOKKEEPING, "status", "caller", "extra_content")
        and value not in (None, "", [], {})
        and (not has_arguments or str(value).lstrip().startswith("{"))
    ]


def normalize_tools(value: Json, *, wrap: bool) -> Tools:
    """Return a list of schemas, or None: Llama's template writes its tool preamble even for an empty list.

    Templates expect OpenAI's wrapper around a function. Without `wrap`, a bare one of OpenAI's is left to them.
    """
    decode = _cached_decoded if type(value) is str and len(value) < 100_000 else decoded
    if not (tools := decode(value, "'tools'")):
        return None
    schemas = [decoded(tool, "a tool") for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(schema, dict) for schema in schemas):
        raise BadRow("'tools' must be a list of JSON schemas")
    return [tool for schema in schemas for tool in _declared(schema, wrap)] or None


def nested_tool(tool: Row) -> Row:
    """Nest a tool's keys under `function`, where templates look. OpenAI's Responses API has them beside `type`."""
    function = tool.get("function") or tool
    if not isinstance(function, dict) or function.get("type") != "function":
        return tool
    declared = {key: value for key, value in function.items() if key != "type" and value is not None}
    return {"type": "function", "function": declared}


def _declared(tool: Row, wrap: bool) -> list[Row]:
    if "function" in tool:
        return [tool]
    if "cachePoint" in tool:
        return []
    if isinstance(spec := tool.get("toolSpec"), dict):  # Bedrock
        schema = spec.get("inputSchema")
        return [_function(spec, "inputSchema", schema.get("json", schema) if isinstance(schema, dict) else schema)]
    if isinstance(functions := tool.get("functionDeclarations", tool.get("function_declarations")), list):  # Gemini
        return [_gemini_function(function) for function in functions]
    if "function_declarations" in tool or "functionDeclarations" in tool:  # the SDK's dump of a tool of Google's own
        tool = {key: value for key, value in tool.items() if value is not None}
    for key in ("input_schema", "inputSchema"):  # Anthropic, and the Model Context Protocol
        if key in tool:
            return [_function(tool, key, tool[key])]
    return [{"type": "function", "function": tool} if wrap else tool]


def _function(declared: Row, schema_key: str, schema: Json) -> Row:
    function = {key: value for key, value in declared.items() if key not in (schema_key, *BOOKKEEPING)}
    parameters = {} if schema is None else {"parameters": decoded(schema, "a tool's schema")}
    return {"type": "function", "function": function | parameters}


def _gemini_function(declared: Json) -> Row:
    if not isinstance(declared, dict):
        raise BadRow("'functionDeclarations' must be a list of objects")
    declared = {key: value for key, value in declared.items() if value is not None}
    for key in ("parametersJsonSchema", "parameters_json_schema"):
        if key in declared:
            return _function(declared, key, declared[key])
    return _function(declared, "parameters", _as_json_schema(declared.get("parameters")))


def _as_json_schema(schema: Json) -> Json:
    """Convert Gemini's schema to JSON Schema.

    Gemini writes "OBJECT" where JSON Schema has "object", and its SDK a null for each keyword that isn't set.
    """
    if isinstance(schema, list):
        return list(map(_as_json_schema, schema))
    if not isinstance(schema, dict):
        return schema
    typed = {}
    for key, item in schema.items():
        if key == "properties" and isinstance(item, dict):  # its keys are names, not keywords
            typed[key] = {name: _as_json_schema(each) for name, each in item.items() if each is not None}
        elif item is not None:
            keyword = words[1] + words[2].title() if (words := _SNAKE_CASE_KEYWORD.fullmatch(key)) else key
            typed[keyword] = item if key in ("default", "example") else _as_json_schema(item)
    return typed | {"type": schema["type"].lower()} if isinstance(schema.get("type"), str) else typed
