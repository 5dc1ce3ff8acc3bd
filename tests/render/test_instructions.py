"""Templates that put words of their own between the last message and the header, as Command R+'s does."""

import pytest
from by_prefixes import CHATS, assert_labels_are_the_references
from helpers import TIDE, call, chat, prepare, say, trained
from vocabularies import small_tokenizer

from trl_ext import load_data
from trl_ext.errors import DataWarning

START, END = "<|START_OF_TURN_TOKEN|>", "<|END_OF_TURN_TOKEN|>"
HEADER = f"{START}<|BOT|>"
INSTRUCTION = f"{START}<|SYSTEM|>Name the tools that you need.{END}"
# A call is never closed: the next turn just begins.
TURNS = (
    "{% if tools %}" + START + "<|SYSTEM|>{{ tools | tojson }}" + END + "{% endif %}"
    "{% for m in messages %}"
    "{% if m.role == 'user' %}" + START + "<|USER|>{{ m.content }}" + END +
    "{% elif m.role != 'assistant' %}" + START + "<|SYSTEM|>{{ m.content }}" + END +
    "{% elif m.tool_calls %}" + HEADER + "{{ m.content }}"
    "{% for c in m.tool_calls %}Use {{ c.function.name }} {{ c.function.arguments | tojson }};{% endfor %}"
    "{% else %}" + HEADER + "{{ m.content }}" + END +
    "{% endif %}{% endfor %}"
)  # fmt: skip
ENDINGS = {
    "after every chat": INSTRUCTION + "{% if add_generation_prompt %}" + HEADER + "{% endif %}",
    "only in the prompt": "{% if add_generation_prompt %}" + INSTRUCTION + HEADER + "{% endif %}",
    "none": "{% if add_generation_prompt %}" + HEADER + "{% endif %}",
}
LOOP = [say("user", "Tide?"), say("assistant", "", tool_calls=[call({"port": "Oban"})]), say("tool", "06:10")]
LOOP += [say("assistant", "At dawn.")]
CALL = 'Use tide {"port": "Oban"};'


@pytest.mark.parametrize("eos", [END, "<|eos|>"])
@pytest.mark.parametrize("ending", ENDINGS)
def test_only_answers_are_trained_each_after_its_prompt(ending, eos):
    tok = small_tokenizer(TURNS + ENDINGS[ending])
    tok.eos_token = eos
    data = load_data([{"messages": LOOP, "tools": [TIDE]}])
    assert trained(data, tok) == [[CALL + END], ["At dawn." + END]]
    prompts = [tok.apply_chat_template(LOOP[:n], [TIDE], add_generation_prompt=True, tokenize=False) for n in (1, 3)]
    texts = [tok.decode(ids) for ids in prepare(data, tok).dataset["input_ids"]]
    assert texts == [prompts[0] + CALL + END, prompts[1] + "At dawn." + END]


@pytest.mark.parametrize("ending", ENDINGS)
def test_an_instruction_gives_the_references_labels(ending):
    tok = small_tokenizer(TURNS + ENDINGS[ending])
    for name in CHATS:
        if "reasoning" not in name:  # the template writes none
            assert_labels_are_the_references(tok, CHATS[name])


def test_no_header_is_trained_in_a_chat_that_is_not_unrolled():
    tok = small_tokenizer(TURNS + ENDINGS["after every chat"])
    with pytest.warns(DataWarning, match="doesn't follow the prompt"):
        assert trained(load_data([{"messages": LOOP}]), tok, unroll_reasoning=False) == [[CALL, "At dawn." + END]]


def test_a_call_that_quotes_the_next_turns_opening_is_trained_whole():
    tok = small_tokenizer(TURNS + ENDINGS["after every chat"])
    messages = [LOOP[0], say("assistant", "", tool_calls=[call({"port": START})]), *LOOP[2:]]
    with pytest.warns(DataWarning, match="quoting a control token"):
        assert trained(load_data([{"messages": messages}]), tok)[0] == [CALL.replace("Oban", START) + END]


def test_words_added_to_a_last_question_are_not_trained():
    tok = small_tokenizer(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{{ ' Be brief.' if loop.last and m.role == 'user' }}<|im_end|>{% endfor %}"
        "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
    )
    assert trained([chat("Q", "A", "R", "B")], tok) == [["A<|im_end|>"], ["B<|im_end|>"]]
    assert_labels_are_the_references(tok, CHATS["plain"])


def test_with_the_loss_on_every_token_the_text_is_the_templates_own():
    tok, row = small_tokenizer(TURNS + ENDINGS["after every chat"]), chat("Q", "A")
    [ids] = prepare([row], tok, assistant_only_loss=False).dataset["input_ids"]
    assert tok.decode(ids) == tok.apply_chat_template(row["messages"], tokenize=False)
