"""Several models, on the command line and under `models:`."""

import json
import re
import shlex

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.launcher.flags.test_flags import problems, read, read_line
from tests.support.manual import ROOT
from tokenloom_launcher.flags.reading import Flags
from tokenloom_launcher.flags.validation import BadSettings
from tokenloom_launcher.settings import ServerSettings, Settings

TEXT = """\
# Für die Weberei
port: 8000
max-model-len: 4K
idle-unload: 5m
x-small: &small
  dtype: half
  max_num_seqs: 4
models:
  - org/plain
  - model: org/own
    served-model-name: [métier, 1.10]
    ctx-size: 512
    lora-modules:
      - {name: a, path: b}
  - <<: *small
    model-id: org/merged:Q4_K_M
    max_num_seqs: 2
    pinned: yes
    idle-unload:
"""
TOP = "--port 8000 --max-total-tokens 4096 --idle-unload 300"
LINES = [
    f"org/plain {TOP}",
    f"""org/own {TOP} --alias métier 1.10 -c 512 --lora-adapters '{{"name": "a", "path": "b"}}'""",
    f"org/merged:Q4_K_M {TOP} --dtype float16 --max-batch-size 2 --pinned --idle-unload never",
]


def models(line="--config c.yaml", **environment):
    return Flags(shlex.split(line), environment).models()


def values(name, line="--config c.yaml", **environment):
    return [getattr(model.settings, name) for model in models(line, **environment)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_an_entry_means_what_its_flags_do(config, encoding, line_end):
    config.write_bytes(TEXT.replace("\n", line_end).encode(encoding))
    assert [dict(model.settings) for model in models()] == [dict(read_line(line)) for line in LINES]
    assert [model.place for model in models()] == [
        "models[0] (c.yaml, line 9)",
        "models[1] (c.yaml, line 10)",
        "models[2] (c.yaml, line 15)",
    ]
    assert read("--config", config) == read_line(LINES[0])


def test_the_manuals_example(config):
    config.write_text(re.search("```yaml\n(.*?)```", (ROOT / "docs/several-models.md").read_text(), re.DOTALL)[1])
    assert values("pinned") == [False, True, False]


def test_an_entry_beats_the_line_the_file_and_variables(config):
    config.write_text("""
        disable-radix-cache: true
        models:
          - a
          - {model: b, dtype: float32, max-batch-size: 2, prefix-caching: true}
          - {model: c, dtype: null, max-batch-size: null, disable-radix-cache: false}
    """)
    assert values("dtype", "--config c.yaml --dtype half") == ["float16", "float32", "auto"]
    assert values("max_batch_size", MAX_BATCH_SIZE="9") == [9, 2, 128]
    assert values("prefix_caching") == [False, True, True]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("a b c --dtype half", "a b c"),
        ("--dtype half a b", "a b"),
        ("a '' b", "a b"),
        ("--cors-allow-origin x y -- a b", "a b"),
        ("--api-key k org/a org/b", "org/a org/b"),
        ("a --served-model-name x b", "a"),
        ("--model a --model b", "b"),
        ("--model a b", "b"),
    ],
)
def test_bare_words_that_are_models(line, expected):
    assert values("model_id", line) == expected.split()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a --dtype half b --dtype float32", "several models stand side by side, and share all flags"),
        ("--trust-remote-code yes org/a", "'yes' is not a flag, and --trust-remote-code before it takes no value"),
        ("--port 1 2 org/a", "'2' is not a flag, and --port before it takes one value"),
        ("--api-key a secret org/a", "--api-key takes only one key"),
        ("--api-key a org/a secret", "--api-key takes only one key"),
        ("--model a b c", "--model names one model"),
        ("--models a b", "name them as in `tokenloom serve A B`"),
        ("a ~no-such-user/b", "there is no such home folder"),
        ("a a", "'a' is listed twice"),
        ("a b --alias x", "--alias can mean only one model, but would apply to 2; give it in that model's entry"),
        ("a b --lora-modules x=y", "--lora-modules can mean only one model"),
        ("a b --grpc-port 5000", "--grpc-port can mean only one model"),
        ("a b --revision 12fd25f7", "--revision can mean only one model"),
        ("a b --role prefill", "b needs port 8998, as a does"),
        ("a b --dtype wide", "--dtype is 'wide'"),
        ("a b --role decode --prefill-replicas 1", "--role cannot be used with --prefill-replicas"),
        ("a --idle-unload soon", "--idle-unload is 'soon': must be seconds, or a duration"),
        ("a --memory-budget-gb nan", "--memory-budget-gb is 'nan'"),
    ],
)
def test_a_line_that_cannot_be_meant(line, message):
    (problem,) = problems(line)
    assert message in problem
    assert "secret" not in problem


def test_a_model_that_another_replaces_is_logged(caplog):
    read_line("--model a --model b")
    assert caplog.messages[0].startswith("b takes the place of a; ")


def test_what_several_models_can_share():
    assert values("revision", "a b --revision main --draft-model d --grpc-port 0") == ["main", "main"]


def test_a_flag_for_one_model_may_be_at_the_top_if_one_takes_it(config):
    config.write_text("alias: x\nmodels: [a, {model: b, alias: y}, {model: c, alias: []}]")
    assert values("served_model_name") == [["x"], ["y"], []]


@pytest.mark.parametrize(
    ("line", "is_essential", "is_pinned"),
    [
        ("", True, True),
        ("a --pinned --idle-unload never", True, True),
        ("a --idle-unload 0", False, False),
        ("a --memory-budget-gb 2", False, False),
        ("a --no-pinned", False, False),
        ("a --idle-unload 9 --grpc-port 0", False, True),
        ("--config c.yaml", False, False),
    ],
)
def test_which_model_is_sole_and_which_pinned(config, line, is_essential, is_pinned):
    config.write_text("models: [a]")
    (model,) = models(line)
    assert (model.is_essential, model.settings.pinned) == (is_essential, is_pinned)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("0", 0), ("0.5", 0.5), ("5m", 300), ("1h30m", 5400), ("500ms", 0.5), ("-1", None), ("never", None)],
)
def test_idle_times(text, seconds):
    assert read("--idle-unload", text).idle_unload == seconds
    assert read("--sleep-idle-seconds", text) == read(IDLE_UNLOAD=text) == read("--idle-unload", text)


def test_a_listed_model_needs_a_name(config):
    config.write_text("models: [a, {model-id: b, served-model-name: ''}]")
    with pytest.raises(BadSettings, match=r"models\[1\] .* has an empty name"):
        models()


def test_common_variables_are_not_read():
    assert values("pinned", "a b", PINNED="1", MODELS="c") == [False, False]
    assert read(LOAD_TIMEOUT="30s") == read()


def test_a_list_beats_a_variables_model_and_an_earlier_list(config, caplog):
    config.write_text("models: [a, b]")
    config.with_name("d.yaml").write_text("models: c")
    assert values("model_id", "--config c.yaml --config d.yaml", MODEL_ID="x") == ["c"]
    assert caplog.messages == ["The variable MODEL_ID has no effect here: the models are listed"]


def test_a_model_beside_a_list_is_refused(config):
    config.write_text("models: [a]")
    advice = "but models (c.yaml, line 1) lists the models; add it to that list, or leave it out"
    assert problems("b --config c.yaml") == [f"The model is 'b', {advice}"]
    assert problems("--config c.yaml", SM_VLLM_MODEL="b") == [f"The variable SM_VLLM_MODEL is 'b', {advice}"]


@pytest.mark.parametrize("command", ["router", "shard"])
@pytest.mark.parametrize("line", ["a b", "--config c.yaml", "a --idle-unload 5", "a --pinned"])
def test_only_serve_has_several_models(config, command, line):
    config.write_text("models: [a]")
    with pytest.raises(BadSettings, match=f"`tokenloom {command}"):
        read(*line.split(), command=command, SHARDS="a:1")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("models:", "models (c.yaml, line 1) is empty"),
        ("models: []", "models (c.yaml, line 1) is empty"),
        ("models:\n  a: {cmd: x}", "models (c.yaml, line 1) must be a list"),
        ("- model: a", "and its models under `models:`"),
        ("model: [a, b]", "several models go under `models:`"),
        ("model: a\nmodels: [b]", "model (c.yaml, line 1) is 'a', but models (c.yaml, line 2) lists the models"),
        ("models: [a]\nmodels: [b]", "models (c.yaml, line 2) repeats models (c.yaml, line 1)"),
        ("models:\n- a\n-\n", "models[1] (c.yaml, line 3) needs `model-id`"),
        ("models:\n- dtype: half", "models[0] (c.yaml, line 2) needs `model-id`"),
        ("models:\n- model: ' '", "models[0] (c.yaml, line 2) needs `model-id`"),
        ("models:\n- [a, b]", "models[0] (c.yaml, line 2) is a list"),
        ("models:\n- model: a\n  model-id: b", "line 3) repeats models[0].model (c.yaml, line 2); each model needs"),
        ("models:\n- model: a\n  tp: 1\n  tp: 2", "models[0].tp (c.yaml, line 4) repeats"),
        ("models:\n- model: a\n  host: x", "models[0].host (c.yaml, line 3) is the whole server's"),
        ("models:\n- model: a\n  allowed-origins: ['*']", "is the whole server's"),
        ("models:\n- model: a\n  rope-scaling: yarn", "models[0].rope-scaling (c.yaml, line 3) cannot be"),
        ("models:\n- a\n- {model: b, alias: a}", "line 3) has the name 'a', as models[0] (c.yaml, line 2) does"),
        ("models:\n- a\n- {model: b, lora-adapters: a=x}", "rename its adapter"),
        ("models:\n- {model: b, lora-modules: =x}", "models[0] (c.yaml, line 2): models[0].lora-modules (c.yaml"),
        ("models:\n- {model: a, grpc-port: 7, dp: 2}\n- {model: b, tgi-grpc-port: 8}", "line 3) needs port 8, as"),
        ("models:\n- {model: a, role: decode, prefill-replicas: 1}", "models[0] (c.yaml, line 2): "),
        ("models: &a [*a]", "has a value that cannot be read"),
        ("models: [" + "a, " * 1001 + "]", "has 1,001 models, but a server takes at most 1,000"),
        ("x-0: &0 {}\n" + "".join(f"x-{n + 1}: &{n + 1} {{<<: [*{n}, *{n}]}}\n" for n in range(60)), "its aliases"),
    ],
    ids=lambda text: text[:40],
)
def test_a_mistake_is_named_with_its_place(config, text, message):
    config.write_text(text)
    (problem,) = problems("--config c.yaml")
    assert message in problem


def test_all_mistakes_are_named_at_once_and_each_once(config):
    config.write_text("tp: 0\nmodels:\n- model: a\n  dtyep: half\n- model: a\n  dtype: wide\n- port: 1\n- b")
    assert sorted(problem.partition(")")[0] for problem in problems("--config c.yaml")) == [
        "models[0].dtyep (c.yaml, line 4",
        "models[1] (c.yaml, line 5",
        "models[1].dtype (c.yaml, line 6",
        "models[2] (c.yaml, line 7",
        "models[2].port (c.yaml, line 7",
        "tp (c.yaml, line 1",
    ]


def test_a_flag_without_effect_is_logged_once(config, caplog):
    config.write_text("block-size: 16\nmodels:\n- a\n- {model: b, seed: 1, pinned: true, idle-unload: 5}")
    flags = Flags(["--config", "c.yaml"], {})
    flags.settings()
    flags.models()
    named = [message.partition(" (")[0] for message in caplog.messages]
    assert named == ["block-size", "models[1].seed", "models[1].idle-unload"]


def test_a_later_error_has_the_models_place_and_spelling(config):
    config.write_text("models:\n- model: a\n  tp: 7")
    error = "--num-shard 7 is too many"
    assert models()[0].explain(error) == "models[0] (c.yaml, line 2): models[0].tp (c.yaml, line 3) 7 is too many"
    assert models("a -tp 7")[0].explain(error) == "-tp 7 is too many"


@pytest.mark.parametrize("name", Settings.names("serve"))
def test_an_entry_takes_every_setting_but_the_servers(config, name):
    config.write_text(json.dumps({"models": [{"model_id": "a", name: None} if name != "model_id" else "a"]}))
    is_ignored = name == "log_level"  # it is harmless, and other servers' files for one model have it
    if name in ServerSettings.model_fields and not is_ignored:
        assert "is the whole server's" in problems("--config c.yaml")[0]
    else:
        assert values("model_id") == ["a"]


KEYS = st.sampled_from([*Settings.names("serve"), "models", "model", "<<", "sc", "allowed-origins", "config", ""])
SCALARS = st.sampled_from([None, True, 0, -1, 1.5, 1e300, "", "a", "4k", "5m", "[", "{}", "a=b", "prefill", "\0"])
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2))
ENTRIES = VALUES | st.dictionaries(KEYS, VALUES, max_size=3).map(lambda flags: {"model-id": "m"} | flags)


@settings(max_examples=100, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(entries=st.lists(ENTRIES, max_size=3))
def test_any_list_gives_models_or_problems_with_their_places(config, entries):
    config.write_text(json.dumps({"models": entries}, indent=1))
    try:
        assert len(models()) == len(entries)
    except BadSettings as error:
        assert all("(c.yaml, line " in problem for problem in error.problems)
