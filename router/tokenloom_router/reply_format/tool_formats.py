"""The ways in which models write tool calls, by maker. Those without a marker are in `unmarked_formats.py`."""

from dataclasses import replace

from tokenloom_router.reply_format.description import ToolFormat
from tokenloom_router.reply_format.patterns import GAP, ID, INDEX, NAME, NEWLINE, either, optional, spaced
from tokenloom_router.reply_format.shapes import (
    BEGIN_LIST,
    END_LIST,
    END_OBJECT,
    function_blocks,
    invoke_list,
    json_blocks,
    json_head,
    json_list,
)
from tokenloom_router.reply_format.unmarked_formats import FUNCTIONARY_3_2, HARMONY, INKLING, LLAMA, MUSE, PYTHONIC
from tokenloom_text import notations

_ID_AND_END = (optional(spaced(', "id": "'), ID, '"'), END_OBJECT)

# Nous Research. Qwen 2.5 and 3, Granite 4, SmolLM3 and many more took it up.
HERMES = replace(
    json_blocks("hermes", "qwen", "qwen25", "granite4", "ernie45", "trinity", start="<tool_call>", end="</tool_call>"),
    signs=("<tool_call>", '"arguments"'),
)

# For a template that has no format. Models that are only told of it write a list, or else fall back on Hermes's form.
_BEGIN_GENERIC = (GAP, either(BEGIN_LIST, ()))
_END_GENERIC = (either((END_LIST, GAP), GAP), "</tool_call>")
GENERIC = ToolFormat(
    names=("generic",),
    marker="<tool_call>",
    opening=_BEGIN_GENERIC,
    head=json_head(),
    tail=(END_OBJECT,),
    separator=(either(spaced(", "), (*_END_GENERIC, GAP, "<tool_call>", *_BEGIN_GENERIC)),),
    closing=_END_GENERIC,
    no_calls=(GAP, BEGIN_LIST, "]", GAP, "</tool_call>"),
)

# AI21. Apriel and Hunyuan write the same.
JAMBA = replace(
    json_list("jamba", "hunyuan_a13b", "apriel", start="<tool_calls>", end="</tool_calls>"), tail=_ID_AND_END
)

# Ai2
OLMO = ToolFormat(
    names=("olmo3",),
    marker="<function_calls>",
    opening=(GAP,),
    head=(NAME,),
    notation=notations.PYTHON,
    separator=("\n",),
    closing=(GAP, "</function_calls>"),
)

# Alibaba: Qwen3-Coder, and Qwen 3.5 and later. Nemotron 3, Step 3.5, MiMo and LFM3 write the same.
QWEN = replace(
    function_blocks(
        "qwen3_coder", "qwen3_xml", "mimo", "step3p5", start="<tool_call>", end="</tool_call>", notation=notations.QWEN
    ),
    short_marker="<function=",
    ends_reasoning=True,
)

# ByteDance
SEED = function_blocks("seed_oss", start="<seed:tool_call>", end="</seed:tool_call>", notation=notations.SEED)

# Cohere
COMMAND = replace(
    json_list("cohere_command3", "cohere_command4", start="<|START_ACTION|>", end="<|END_ACTION|>"),
    head=(spaced('{"tool_call_id": "'), INDEX, spaced('", "tool_name": "'), NAME, spaced('", "parameters": ')),
)
COMMAND_R = replace(
    json_list("command_r", start="Action:\n```json", end="```"), head=json_head("tool_name", "parameters")
)

# DeepSeek. The templates of V3 and R1 forget the closing after a single call.
DEEPSEEK_V3 = ToolFormat(
    names=("deepseek_v3", "deepseekv3"),
    marker="<｜tool▁calls▁begin｜>",
    head=(GAP, "<｜tool▁call▁begin｜>function<｜tool▁sep｜>", NAME, "\n```json\n"),
    tail=(NEWLINE, "```", GAP, "<｜tool▁call▁end｜>"),
    separator=(NEWLINE,),
    closing=(either((GAP, "<｜tool▁calls▁end｜>"), ()),),
)
DEEPSEEK_V3_1 = ToolFormat(
    names=("deepseek_v31", "deepseekv31"),
    marker="<｜tool▁calls▁begin｜>",
    head=(GAP, "<｜tool▁call▁begin｜>", NAME, "<｜tool▁sep｜>"),
    tail=("<｜tool▁call▁end｜>",),
    separator=(),
    closing=(GAP, "<｜tool▁calls▁end｜>"),
)
DEEPSEEK_V3_2 = invoke_list(
    "deepseek_v32", "deepseekv32", outer="｜DSML｜function_calls", inner="｜DSML｜invoke", notation=notations.DSML
)
DEEPSEEK_V4 = invoke_list(
    "deepseek_v4", "deepseekv4", outer="｜DSML｜tool_calls", inner="｜DSML｜invoke", notation=notations.DSML
)
DEEPSEEK_V4_1 = invoke_list(
    *("deepseek_v41", "deepseekv41", *DEEPSEEK_V4.names),
    outer="｜DSML｜ calls",
    inner="｜DSML｜ invoke",
    notation=replace(notations.DSML, before_key='<｜DSML｜ parameter name="', after_value="</｜DSML｜ parameter>"),
)

# Fireworks. Phi-4-mini writes the same.
FIREFUNCTION = replace(json_list("firefunction", "phi4_mini_json", start="functools["), opening=())

# Google
GEMMA_4 = ToolFormat(
    names=("gemma4",),
    marker="<|tool_call>",
    head=("call:", NAME),
    notation=notations.GEMMA,
    tail=("<tool_call|>",),
    separator=("<|tool_call>",),
    ends_reasoning=True,
    has_text_after=True,
)
FUNCTION_GEMMA = ToolFormat(
    names=("functiongemma",),
    marker="<start_function_call>",
    head=("call:", NAME),
    notation=notations.Delimited("<escape>"),
    tail=("<end_function_call>",),
    separator=("<start_function_call>",),
    closing=(optional("<start_function_response>"),),
)

# IBM: Granite 3
GRANITE = replace(json_list("granite", start="<|tool_call|>"), signs=("<|tool_call|>",))

# IFM
K2_HORIZON = ToolFormat(
    names=("k2_horizon",),
    marker="<ifm|tool_calls>",
    head=(NEWLINE, "<ifm|tool_call>", NAME),
    notation=notations.Tagged("<ifm|arg_key>", "</ifm|arg_key>", "</ifm|arg_value>", before_value="<ifm|arg_value>"),
    tail=("</ifm|tool_call>",),
    separator=(),
    closing=(NEWLINE, "</ifm|tool_calls>"),
)

# Liquid
LFM = ToolFormat(
    names=("lfm2",),
    marker="<|tool_call_start|>",
    opening=("[",),
    head=(NAME,),
    notation=notations.PYTHON,
    separator=(spaced(", "),),
    closing=("]", "<|tool_call_end|>"),
    has_text_after=True,
    signs=("List of tools: ", "<|im_start|>"),
)

# MeetKai
FUNCTIONARY_3_1 = ToolFormat(
    names=("functionary",), marker="<function=", head=(NAME, ">"), tail=("</function>",), separator=("<function=",)
)

# Meituan
LONGCAT = json_blocks("longcat", start="<longcat_tool_call>", end="</longcat_tool_call>")

# MiniMax
MINIMAX_M1 = ToolFormat(
    names=("minimax",),
    marker="<tool_calls>",
    head=(NEWLINE, *json_head()),
    tail=(END_OBJECT,),
    separator=(),
    closing=(NEWLINE, "</tool_calls>"),
)
MINIMAX_M2 = invoke_list("minimax_m2", outer="minimax:tool_call", inner="invoke", notation=notations.MINIMAX)
_M3 = notations.MINIMAX_M3.prefix
MINIMAX_M3 = ToolFormat(
    names=("minimax_m3",),
    marker=f"{_M3}<tool_call>",
    head=(NEWLINE, f'{_M3}<invoke name="', NAME, '">'),
    notation=notations.MINIMAX_M3,
    tail=(f"{_M3}</invoke>",),
    separator=(),
    closing=(NEWLINE, f"{_M3}</tool_call>"),
)

# Mistral: a list up to Nemo, and a marker for each call since.
OLD_MISTRAL = replace(
    json_list("mistral", start="[TOOL_CALLS]"),
    tail=_ID_AND_END,
    ids="nine_characters",
)
NEW_MISTRAL = ToolFormat(
    names=("mistral",),
    marker="[TOOL_CALLS]",
    head=(NAME, optional("[CALL_ID]", ID), "[ARGS]"),
    separator=("[TOOL_CALLS]",),
    ids="nine_characters",
)

# Moonshot
KIMI_K2 = ToolFormat(
    names=("kimi_k2",),
    marker="<|tool_calls_section_begin|>",
    head=(GAP, "<|tool_call_begin|>", GAP, "functions.", NAME, ":", INDEX, GAP, "<|tool_call_argument_begin|>", GAP),
    tail=(GAP, "<|tool_call_end|>"),
    separator=(),
    closing=(GAP, "<|tool_calls_section_end|>"),
    ends_reasoning=True,
    ids="name_and_index",
    signs=("<|tool_calls_section_begin|>",),
)
KIMI_K3 = ToolFormat(
    names=("kimi_k3",),
    marker="<|open|>tools<|sep|>",
    head=('<|open|>call tool="', NAME, '" index="', INDEX, '"<|sep|>'),
    notation=notations.KIMI_K3,
    tail=("<|close|>call<|sep|>",),
    separator=(),
    closing=("<|close|>tools<|sep|>",),
)

# NVIDIA: Nemotron 2
NEMOTRON = json_list("nemotron_json", start="<TOOLCALL>", end="</TOOLCALL>")

# OpenBMB
MINICPM = ToolFormat(
    names=("minicpm5",),
    marker='<function name="',
    head=(NAME, '">'),
    notation=notations.MINICPM,
    tail=("</function>",),
    separator=(NEWLINE, '<function name="'),
)

# Sber
GIGACHAT = ToolFormat(
    names=("gigachat3",), marker="<|function_call|>", head=json_head(), tail=(END_OBJECT,), separator=None
)

# Shanghai AI Laboratory
INTERNLM = replace(
    json_blocks("internlm", "interns1", start="<|action_start|><|plugin|>", end="<|action_end|>"),
    head=(NEWLINE, *json_head("name", "parameters")),
    signs=("<|action_start|><|plugin|>",),
)

# Swiss AI
APERTUS = replace(
    json_list("apertus", "apertus2509", start="<|tools_prefix|>", end="<|tools_suffix|>"),
    head=(spaced('{"'), NAME, spaced('": ')),
)

# Tencent
HY_3 = ToolFormat(
    names=("hy_v3", "hunyuan"),
    marker="<tool_calls:opensource>",
    head=(NEWLINE, "<tool_call:opensource>", NAME, "<tool_sep:opensource>"),
    notation=notations.Tagged(
        "<arg_key:opensource>", "</arg_key:opensource>", "</arg_value:opensource>", "<arg_value:opensource>"
    ),
    tail=("</tool_call:opensource>",),
    separator=(),
    closing=(NEWLINE, "</tool_calls:opensource>"),
)

# Upstage
SOLAR = ToolFormat(
    names=("solar_open",),
    marker="<|tool_calls|>",
    head=("<|tool_call:begin|>", ID, "<|tool_call:name|>", NAME, "<|tool_call:args|>"),
    tail=("<|tool_call:end|>",),
    separator=(),
    closing=(optional("<|calls|>"),),
)

# Z.ai: GLM-4.5 and later. Laguna, Ling and Spark write the same.
GLM = ToolFormat(
    names=("glm45", "glm", "glm47", "poolside_v1"),
    marker="<tool_call>",
    head=(NAME,),
    notation=notations.GLM,
    tail=("</tool_call>",),
    separator=(GAP, "<tool_call>"),
    ends_reasoning=True,
)

# Of those that share a name, the flag means the first unless the template writes another.
TOOL_FORMATS = (
    *(HERMES, JAMBA, OLMO, QWEN, SEED, COMMAND, COMMAND_R, FIREFUNCTION, GEMMA_4, FUNCTION_GEMMA, GRANITE, K2_HORIZON),
    *(DEEPSEEK_V3, DEEPSEEK_V3_1, DEEPSEEK_V3_2, DEEPSEEK_V4, DEEPSEEK_V4_1, LFM, FUNCTIONARY_3_1, FUNCTIONARY_3_2),
    *(LONGCAT, LLAMA, PYTHONIC, MUSE, MINIMAX_M1, MINIMAX_M2, MINIMAX_M3, OLD_MISTRAL, NEW_MISTRAL, KIMI_K2, KIMI_K3),
    *(NEMOTRON, HARMONY, MINICPM, GIGACHAT, INTERNLM, APERTUS, HY_3, INKLING, SOLAR, GLM),
)


def tool_formats_named(name: str) -> list[ToolFormat]:
    """Takes a name of ours, vLLM's or SGLang's. They differ in hyphens and underscores."""
    return [one for one in (*TOOL_FORMATS, GENERIC) if name.replace("-", "_") in one.names]
