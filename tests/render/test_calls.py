import pytest
from helpers import TIDE, call, say
from vocabularies import small_tokenizer, template

from trl_ext.core.settings import Settings
from trl_ext.dialects.canonical import Chat
from trl_ext.render.spans.renderer import Renderer


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "gptoss", "glm5", "gemma4", "deepseekv3"]
)
def test_a_call_is_recognised_in_its_templates_form_and_a_broken_one_is_not(name):
    renderer = Renderer(small_tokenizer(template(name)), Settings(on_unrendered="omit"))
    [example] = renderer.render(
        Chat([say("user", "Q"), say("assistant", "", tool_calls=[call({"port": "Brest"})])], [TIDE])
    )
    written, form = example.text[slice(*example.spans[0])].removesuffix(example.stops[0] or ""), renderer.call_form()
    assert form.call_in(written)[0] == form.call_in(other := written.replace("Brest", "Calais"))[0] == "tide"
    assert form.call_in(other) != form.call_in(written) == form.call_in(written + "\n")
    assert form.call_in(written[: written.index("Brest")]) is form.call_in("The tide is high.") is None


def test_a_template_without_calls_has_no_form():
    assert Renderer(small_tokenizer(template("llama3")), Settings()).call_form() is None
