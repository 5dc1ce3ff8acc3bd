"""No turn is trained to stop where a call follows, unless the user accepts it."""

import pytest
from helpers import TIDE, call, prepare, say, trained
from render.test_habits import CALLS, END, HEADER, tokenizer_with
from vocabularies import chatml_tokenizer, small_tokenizer, template

from trl_ext import DataError, load_data
from trl_ext.errors import DataWarning

QUESTION, TEXT = say("user", "Tide?"), say("assistant", "Let me look.")
CALL = say("assistant", "", tool_calls=[call({"port": "Oban"})])
REST = [say("tool", "06:10"), say("assistant", "At dawn.")]
FORMS = {"two messages": [TEXT, CALL], "one message": [CALL | TEXT]}
LLAMA = small_tokenizer(template("llama3_1"))
LLAMAS_CALL = '{"name": "tide", "parameters": {"port": "Oban"}}<|eot_id|>'


def data(*answers):
    return load_data([{"messages": [QUESTION, *answers, *REST], "tools": [TIDE]}])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("answers_only", [True, False])
def test_text_that_a_template_drops_beside_a_call_is_refused(form, answers_only):
    with pytest.raises(DataError, match='row 0.*drops the text of message 1.*on_unrendered="omit"'):
        prepare(data(*FORMS[form]), LLAMA, assistant_only_loss=answers_only)


@pytest.mark.parametrize("form", FORMS)
def test_without_that_text_the_call_follows_the_prompt(form):
    with pytest.warns(DataWarning, match="missing the text beside a tool call"):
        [example] = prepare(data(*FORMS[form]), LLAMA, on_unrendered="omit").dataset
    prompt = LLAMA.apply_chat_template([QUESTION], [TIDE], add_generation_prompt=True, tokenize=False)
    assert LLAMA.decode(example["input_ids"]).startswith(prompt + LLAMAS_CALL)
    assert trained(data(*FORMS[form]), LLAMA, on_unrendered="omit") == [[LLAMAS_CALL, "At dawn.<|eot_id|>"]]


@pytest.mark.parametrize("form", FORMS)
def test_text_after_which_a_template_stops_the_turn_is_refused_or_left_out(form):
    closed_text = "{% if m.content and m.tool_calls %}" + END + HEADER + "{% endif %}"
    tok = tokenizer_with({"assistant": HEADER + "{{ m.content }}" + closed_text + CALLS + END})
    with pytest.raises(DataError, match='stops the turn after the text of message 1.*on_unrendered="omit"'):
        prepare(data(*FORMS[form]), tok)
    runs = trained(data(*FORMS[form]), tok, on_unrendered="omit")
    assert runs == [['<call>tide {"port": "Oban"}</call>' + END, "At dawn." + END]]


def test_calls_that_a_template_cant_write_as_one_turn_are_refused_or_stay_apart():
    with pytest.raises(DataError, match='message 1 and the tool call in message 2.*on_unrendered="omit"'):
        prepare(data(CALL, CALL), LLAMA)
    with pytest.warns(DataWarning, match="as separate turns"):
        [runs] = trained(data(CALL, CALL), LLAMA, on_unrendered="omit")
    assert runs == [LLAMAS_CALL, LLAMAS_CALL, "At dawn.<|eot_id|>"]


def test_text_and_a_call_of_different_weights_are_refused():
    with pytest.raises(DataError, match="stop before the call. Give them the same weight"):
        prepare(data(TEXT | {"weight": 2}, CALL), chatml_tokenizer())


def test_untrained_text_before_a_call_is_no_reason_to_refuse():
    assert trained(data(TEXT | {"weight": 0}, CALL), LLAMA) == [[LLAMAS_CALL, "At dawn.<|eot_id|>"]]
    assert trained(data(TEXT, CALL), LLAMA, train_on_turns="last") == [["At dawn.<|eot_id|>"]]


def test_a_template_that_writes_both_trains_them_as_one_turn():
    [[first, _]] = trained(data(TEXT, CALL), chatml_tokenizer())
    assert first.startswith("Let me look.\n<tool_call>") and first.count(END) == 1
