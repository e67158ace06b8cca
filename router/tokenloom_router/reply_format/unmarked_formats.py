"""The formats whose tool calls begin with no marker, by maker: each call is a message, or they are the whole reply."""

from tokenloom_router.reply_format import framings
from tokenloom_router.reply_format.description import ToolFormat
from tokenloom_router.reply_format.patterns import NAME, NEWLINE, either, optional, spaced
from tokenloom_router.reply_format.shapes import END_OBJECT, json_head
from tokenloom_text import notations

# MeetKai
FUNCTIONARY_3_2 = ToolFormat(
    names=("functionary",), framing=framings.FUNCTIONARY, head=(NAME, "\n"), separator=(">>>",)
)

# Meta. Llama's JSON has no marker, so each way of spacing its beginning is spelled out.
_LLAMA_OPENINGS = tuple(
    f'{tag}{{{indent}{kind}"name"{colon}"'
    for tag in ("", "<|python_tag|>")
    for indent in ("", " ", "\n", "\n  ", "\n    ", "\n\t")
    for colon in (": ", ":")
    for kind in ("", f'"type"{colon}"function",{indent or colon[1:]}')
)
LLAMA = ToolFormat(
    names=("llama3_json", "llama3", "llama4_json"),
    bare_openings=_LLAMA_OPENINGS,
    head=(NAME, spaced('", "parameters": ')),
    tail=(END_OBJECT,),
    separator=None,
)
PYTHONIC = ToolFormat(
    names=("pythonic", "llama4_pythonic"),
    bare_openings=("[", "<|python_start|>["),
    is_known_by_name=True,
    head=(NAME,),
    notation=notations.PYTHON,
    separator=(spaced(", "),),
    closing=("]", optional("<|python_end|>")),
)
MUSE = ToolFormat(
    names=("muse",),
    framing=framings.MUSE,
    head=(" to=", NAME, "<|message|><atem:function_calls>", NEWLINE, '<atem:invoke name="', NAME, '">'),
    notation=notations.Tagged('<atem:parameter name="', '">', "</atem:parameter>"),
    tail=("</atem:invoke>", NEWLINE, "</atem:function_calls>"),
    separator=("<|eom|>", framings.MUSE.header),
)

# OpenAI. The template names the tool before the channel, and the model mostly after it.
_CHANNEL = either("<|channel|>commentary", "<|channel|>analysis")
_NAME_FIRST = (" to=functions.", NAME, _CHANNEL)
_JSON_TYPE = either(" json", " <|constrain|>json", " <|constrain|> json", "<|constrain|>json", " code", ())
HARMONY = ToolFormat(
    names=("harmony", "openai", "gpt_oss"),
    framing=framings.HARMONY,
    head=(either(_NAME_FIRST, (_CHANNEL, " to=functions.", NAME)), _JSON_TYPE, "<|message|>"),
    budgeted_head=(either(_NAME_FIRST, ("<|channel|>commentary to=functions.", NAME)), _JSON_TYPE, "<|message|>"),
    separator=("<|end|>", framings.HARMONY.header),
    closing=(optional("<|call|>"),),
)

# Thinking Machines
INKLING = ToolFormat(
    names=("inkling",),
    framing=framings.INKLING,
    head=(NAME, "<|content_invoke_tool_json|>", *json_head("name", "args")),
    tail=(END_OBJECT, "<|end_message|>"),
    separator=(framings.INKLING.header,),
)
