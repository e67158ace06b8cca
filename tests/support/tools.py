"""Tools, and chat templates that write calls as each family of models does."""

from tests.support.models import add_markers, edit_json, save_tiny

CITIES = ["Paris", 'a "}{" \\ é']
PLACE = {"type": "object", "properties": {"city": {"enum": CITIES}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Today's weather in a city.", "parameters": PLACE}
CLOCK = {"name": "weather_clock"}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, CLOCK)]
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]


def template_with(calls, ending=""):
    return (
        "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.tool_call_id }}\n"
        "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
        "{% for c in m.tool_calls %}{% set f = c.function %}" + calls + "{% endfor %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n" + ending + "{% endif %}"
    )


_NINE = "{{ '' if c.id | length == 9 else raise_exception('An id has nine characters') }}"
_THINKING = "{% if enable_thinking is false %}<think></think>{% elif opens %}<think>\n{% endif %}"
TEMPLATES = {
    "hermes": template_with("{{ '' if loop.first else '\n' }}<tool_call>\n{{ f | tojson }}\n</tool_call>", _THINKING),
    "llama": template_with("{{ {'name': f.name, 'parameters': f.arguments} | tojson }}"),
    "old mistral": template_with(
        _NINE + "{{ '[TOOL_CALLS] [' if loop.first else ', ' }}{{ dict(f, id=c.id) | tojson }}{{ ']' if loop.last }}"
    ),
    "new mistral": template_with(_NINE + "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}"),
    "qwen": template_with(
        "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments | items %}"
        "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
        _THINKING,
    ),
    "gemma": "{# Reasoning ends with <channel|>. #}"
    + template_with(
        "<|tool_call>call:{{ f.name }}{{ '{' }}{% for key, value in f.arguments | items %}{{ ',' if not loop.first }}"
        "{{ key }}:{{ '<|\"|>' + value + '<|\"|>' if value is string else value }}{% endfor %}}<tool_call|>"
    )
    + "{% if messages[-1].role == 'tool' and messages[-2].content %}<turn|>\n{% endif %}",
    "harmony": template_with(
        " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
    ).replace("{{ m.content }}", "{{ '<|channel|>final<|message|>' + m.content if m.content }}"),
    "unknown": template_with("<ask tool={{ f.name }}>{{ f.arguments | tojson }}</ask>"),
}
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]"]
IDS = {marker: 49152 + i for i, marker in enumerate(MARKERS)} | {"end": 2}


def save_tool_model(folder, smol, template, special=True):
    """Its weights are random, so tests steer it with `logit_bias`."""
    add_markers(save_tiny(folder, tokenizer_from=smol, vocab_size=49161), *MARKERS, special=special)
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    return folder


def bias(**weights):
    return {str(IDS[marker]): weight for marker, weight in weights.items()}


def written(form, *calls):
    return form.write([{"function": {"name": name, "arguments": arguments}} for name, arguments in calls])
