"""Chat templates for Mistral's checkpoints that have none, since the version of their tekken.json fixes the format."""

VERSIONS = {"v7": 7, "v11": 11, "v13": 13}

_TEMPLATE = """
{%- set asked = namespace(turns=[]) %}
{%- for message in messages %}
  {%- if message.role == 'user' and (loop.first or loop.previtem.role != 'user') %}
    {%- set asked.turns = [asked.turns[0] if asked.turns else loop.index, loop.index] %}
  {%- endif %}
{%- endfor %}
{{- '<s>' }}
{%- for message in messages %}
  {%- set begins_turn = loop.first or loop.previtem.role != message.role %}
  {%- set ends_turn = loop.last or loop.nextitem.role != message.role %}
  {%- if message.role == 'system' %}
    {{- '[SYSTEM_PROMPT]' + message.content + '[/SYSTEM_PROMPT]' }}
  {%- elif message.role == 'user' %}
    {%- if tools and loop.index == asked.turns[0 if version >= 13 else -1] %}
      {{- '[AVAILABLE_TOOLS]' + tools | tojson + '[/AVAILABLE_TOOLS]' }}
    {%- endif %}
    {{- ('[INST]' if begins_turn else '\\n\\n') + message.content + ('[/INST]' if ends_turn else '') }}
  {%- elif message.role == 'assistant' %}
    {{- ('' if begins_turn else '\\n\\n') + message.content.rstrip(' ') }}
    {%- for call in message.tool_calls or [] %}
      {%- if version == 7 %}
        {{- '[TOOL_CALLS][' if loop.first else ', ' }}
        {{- {'name': call.function.name, 'arguments': call.function.arguments, 'id': call.id} | tojson }}
        {{- ']' if loop.last else '' }}
      {%- else %}
        {{- '[TOOL_CALLS]' + call.function.name + ('[CALL_ID]' + call.id if version == 11 else '') }}
        {{- '[ARGS]' + call.function.arguments | tojson }}
      {%- endif %}
    {%- endfor %}
    {{- '</s>' if ends_turn else '' }}
  {%- elif message.role == 'tool' %}
    {{- '[TOOL_RESULTS]' + (message.tool_call_id + '[TOOL_CONTENT]' if version < 13 else '') }}
    {{- message.content + '[/TOOL_RESULTS]' }}
  {%- else %}
    {{- raise_exception('a role must be system, user, assistant or tool') }}
  {%- endif %}
{%- endfor %}"""


def tekken_template(version: str) -> str | None:
    if version not in VERSIONS:
        return None
    return f"{{%- set version = {VERSIONS[version]} %}}{_TEMPLATE}"
