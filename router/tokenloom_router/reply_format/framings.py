"""The ways in which models set off their reasoning and their text, by maker."""

from tokenloom_router.reply_format.description import PLAIN, Framing, Span
from tokenloom_router.reply_format.patterns import Pattern, Varying, optional


def _simple(*names: str, start: str, end: str) -> Framing:
    """Returns the framing of a model that marks only its reasoning."""
    return Framing(names=names, reasonings=(Span(start, end),), signs=(start,))


UNMARKED = Framing(names=("none",))

# DeepSeek, Qwen, GLM, Kimi K2, Nemotron, MiniMax-M2, Olmo, Step and most others.
THINK = Framing(
    names=(
        *("think", "deepseek_r1", "deepseek_v3", "deepseek_v4", "qwen3", "qwen3_thinking", "glm45", "glm47", "holo2"),
        *("kimi_k2", "mimo", "minimax", "minimax_m2", "minimax_m2_append_think", "minimax_append_think", "olmo3"),
        *("nemotron_v3", "nemotron_3", "nano_v3", "poolside_v1", "step3", "step3p5", "interns1"),
    ),
    reasonings=(Span("<think>", "</think>"),),
    signs=("think>",),
)

# Baidu and IBM
RESPONSE_TAGS = Framing(
    names=("granite", "ernie45"),
    reasonings=THINK.reasonings,
    answers=(Span("<response>", "</response>"), PLAIN),
    signs=("<think>", "<response>"),
)
GRANITE_3_2 = Framing(
    names=("granite",),
    reasonings=(Span("Here is my thought process:", "Here is my response:"),),
    signs=("Here is my thought process:",),
)

# ByteDance
SEED = _simple("seed_oss", start="<seed:think>", end="</seed:think>")

# Cohere
_COHERE_THINKING = Span("<|START_THINKING|>", "<|END_THINKING|>")
COMMAND_3 = Framing(
    names=("cohere_command3",),
    reasonings=(_COHERE_THINKING,),
    answers=(Span("<|START_RESPONSE|>", "<|END_RESPONSE|>"), PLAIN),
    signs=("<|START_RESPONSE|>",),
)
COMMAND_4 = Framing(
    names=("cohere_command4",),
    reasonings=(_COHERE_THINKING,),
    answers=(Span("<|START_TEXT|>", "<|END_TEXT|>"), PLAIN),
    signs=("<|START_TEXT|>",),
)

# Google
GEMMA_4 = Framing(
    names=("gemma4",),
    reasonings=(Span("<|channel>thought", "<channel|>"),),
    ending="<|tool_response>",
    has_stray_reasoning=True,
    turn=Span("<|turn>model\n", "<turn|>\n"),
    signs=("<channel|>",),
)

# IFM
K2_HORIZON = Framing(
    names=("k2_horizon",),
    reasonings=tuple(Span(f"<ifm|{tag}>", f"</ifm|{tag}>") for tag in ("think", "think_fast", "think_faster")),
    signs=("<ifm|think>",),
)

# MeetKai. Its prompt ends with ">>>", and the model names a tool or everyone.
FUNCTIONARY = Framing(names=("functionary",), answers=(Span("all\n", ">>>"),), signs=(">>>all",))

# Meta
MUSE = Framing(
    names=("muse",),
    reasonings=(Span(" to=self<|message|>", "<|eom|>"),),
    answers=(Span(" to=user<|message|>"), Span("<|message|>")),
    preamble=Span(" to=commentary<|message|>", "<|eom|>"),
    header="<|start|>assistant",
    signs=("to=self", "<|eom|>"),
)

# MiniMax. A reply without reasoning may begin by closing it.
MINIMAX_M3 = Framing(
    names=("minimax_m3",),
    reasonings=(Span("<mm:think>", "</mm:think>"),),
    answers=(PLAIN, Span("</mm:think>")),
    signs=("<mm:think>",),
)

# Mistral
MISTRAL = _simple("mistral", start="[THINK]", end="[/THINK]")

# Moonshot
KIMI_VL = _simple("kimi", start="◁think▷", end="◁/think▷")
KIMI_K3 = Framing(
    names=("kimi_k3",),
    reasonings=(Span("<|open|>think<|sep|>", "<|close|>think<|sep|>"),),
    answers=(Span("<|open|>response<|sep|>", "<|close|>response<|sep|>"),),
    ending="<|close|>message<|sep|>",
    signs=("<|open|>response<|sep|>",),
)


# OpenAI
def _any_header(channel: str) -> Pattern:
    """Returns a header with any recipient or content type. The model sometimes names a channel too many."""
    words = Varying("", "[^<]{0,100}")
    recipient = optional(" to=", words)
    other_channel = optional("<|channel|>", words)
    content_type = optional("<|constrain|>", words)
    return (recipient, other_channel, f"<|channel|>{channel}", words, content_type, "<|message|>")


HARMONY = Framing(
    names=("harmony", "openai_gptoss", "gpt_oss"),
    reasonings=(Span("<|channel|>analysis<|message|>", "<|end|>", _any_header("analysis")),),
    answers=(
        Span("<|channel|>final<|message|>", "<|end|>", _any_header("")),
        Span("<|channel|>final <|constrain|>json<|message|>", "<|end|>"),
        Span("<|channel|>final <|constrain|>JSON<|message|>", "<|end|>"),
    ),
    preamble=Span("<|channel|>commentary<|message|>", "<|end|>"),
    header="<|start|>assistant",
    ending="<|return|>",
    signs=("<|channel|>final<|message|>",),
)

# ServiceNow
APRIEL = Framing(
    names=("apriel",),
    reasonings=(Span("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),),
    answers=(Span(end="[END FINAL RESPONSE]"),),
    signs=("[BEGIN FINAL RESPONSE]",),
)

# Swiss AI
APERTUS = _simple("apertus", "apertus2509", start="<|inner_prefix|>", end="<|inner_suffix|>")

# Tencent
HUNYUAN = Framing(
    names=("hunyuan_a13b",),
    reasonings=THINK.reasonings,
    answers=(Span("<answer>", "</answer>"), PLAIN),
    signs=("<answer>", "<|extra_0|>"),
)
HY_3 = _simple("hy_v3", "hunyuan", start="<think:opensource>", end="</think:opensource>")

# Thinking Machines
INKLING = Framing(
    names=("inkling",),
    reasonings=(Span("<|content_thinking|>", "<|end_message|>"),),
    answers=(Span("<|content_text|>", "<|end_message|>"),),
    header="<|message_model|>",
    ending="<|content_model_end_sampling|>",
    signs=("<|content_text|>", "<|message_model|>"),
)

# Upstage
SOLAR = Framing(
    names=("solar_open",),
    reasonings=(Span("<|think|>", "<|end|>"),),
    answers=(Span("<|content|>", "<|end|>"),),
    header="<|begin|>assistant",
    signs=("<|begin|>assistant", "<|content|>"),
)

# The first whose signs a template has is its framing, so the commonest signs come last.
FRAMINGS = (
    *(HARMONY, MUSE, INKLING, SOLAR, KIMI_K3, FUNCTIONARY, COMMAND_4, COMMAND_3, GEMMA_4, K2_HORIZON, MINIMAX_M3),
    *(SEED, MISTRAL, KIMI_VL, APRIEL, APERTUS, HY_3, RESPONSE_TAGS, GRANITE_3_2, HUNYUAN, THINK),
)


def framing_named(name: str) -> Framing | None:
    """Takes a name of ours, vLLM's or SGLang's. They differ in hyphens and underscores."""
    return next((framing for framing in FRAMINGS if name.replace("-", "_") in framing.names), None)
