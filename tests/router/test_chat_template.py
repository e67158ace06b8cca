import pytest
from transformers import AutoTokenizer

from tokenloom_proto.errors import InvalidRequest
from tokenloom_router.chat_template import ChatTemplate, load_chat_template
from tokenloom_text.files import named_tokens

MESSAGES = [{"role": "user", "content": " Hi <b> & é "}, {"role": "assistant", "content": "Well,"}]
ELABORATE = """{{ bos_token }}
{% for m in messages %}
  {% if m.role == 'skip' %}{% continue %}{% endif %}
  {% generation %}{{ m | tojson }}{% endgeneration %} {{ m.content.strip() }}{{ eos_token }}
{% endfor %}
{% if tools is not none %}tools{% endif %}{{ strftime_now('%%') }}{{ mood }}{{ documents | tojson(indent=2) }}
"""


@pytest.mark.parametrize(("source", "leave_open"), [(None, False), (None, True), (ELABORATE, False)])
def test_rendering_matches_transformers(smol, source, leave_open):
    template = ChatTemplate(source, named_tokens(smol)) if source else load_chat_template(smol)
    variables = {"add_generation_prompt": not leave_open, "mood": "calm", "documents": [{"title": "t", "text": "x"}]}
    expected = AutoTokenizer.from_pretrained(smol).apply_chat_template(
        MESSAGES, chat_template=source, tokenize=False, continue_final_message=leave_open, **variables
    )
    assert template.render(MESSAGES, variables, leave_open) == expected


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages[0].content + 1 }}", "concatenate"),
    ],
)
def test_a_refusal_or_failure_is_the_requests_fault(source, cause):
    with pytest.raises(InvalidRequest, match=cause):
        ChatTemplate(source, {}).render(MESSAGES, {})
