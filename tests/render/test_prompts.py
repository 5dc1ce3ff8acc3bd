"""Each answer follows the prompt that it has at inference, and ends in a stop."""

import pytest
from helpers import TIDE, call, chat, prepare, say, trained, trained_runs
from vocabularies import chatml_tokenizer, small_tokenizer, template, tokenizer

from trl_ext import DataError, load_data
from trl_ext.errors import DataWarning

END, EOS = "<|im_end|>", "<｜end▁of▁sentence｜>"
CHATML = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def reasoned(**more):
    return {"messages": [say("user", "Tide?"), say("assistant", "Dawn.", reasoning_content="Hm.")], **more}


def split_at_the_answer(row, tok, **options):
    [example] = prepare(load_data([row]), tok, **options).dataset
    [answer] = trained_runs(example, tok)
    return tok.decode(example["input_ids"]).partition(answer)[0], answer


@pytest.mark.parametrize(
    ("name", "row", "expected"),
    [
        ("deepseek_r1_distill", reasoned(), f"Hm.\n</think>\n\nDawn.{EOS}"),
        ("deepseek_r1_distill", chat("Tide?", "Hm.</think>Dawn."), f"Hm.\n</think>\n\nDawn.{EOS}"),
        ("deepseek_r1_distill", chat("Tide?", "Dawn."), f"</think>\n\nDawn.{EOS}"),
        ("deepseek_r1_distill_training", chat("Tide?", "<think>Hm.</think>Dawn."), f"Hm.</think>Dawn.{EOS}"),
        ("olmo3_think", chat("Tide?", "Dawn."), "</think>\n\nDawn.<|eos|>"),
        ("nemotron_3_nano", chat("Tide?", "Dawn."), f"</think>Dawn.{END}"),
    ],
)
def test_an_open_block_gets_the_reasoning_and_is_closed(name, row, expected):
    tok = small_tokenizer(template(name))
    prompt = tok.apply_chat_template(row["messages"][:1], add_generation_prompt=True, tokenize=False)
    assert split_at_the_answer(row, tok) == (prompt, expected)


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v7", "gemma4_v10"])
def test_reasoning_switches_thinking_on_unless_the_row_says_otherwise(name):
    tok = small_tokenizer(template(name))
    prompt, answer = split_at_the_answer(reasoned(), tok)
    assert "<|think|>" in prompt and answer == "<|channel>thought\nHm.\n<channel|>Dawn.<turn|>"
    for row in (reasoned(chat_template_kwargs={"enable_thinking": False}), chat("Tide?", "Dawn.")):
        prompt, answer = split_at_the_answer(row, tok)
        assert "<|think|>" not in prompt and "Hm." not in prompt and answer.endswith("Dawn.<turn|>")


def test_tags_that_the_template_doesnt_know_are_no_reasoning():
    row = chat("Tide?", "<reasoning>Hm.</reasoning>Dawn.")
    prompt, answer = split_at_the_answer(row, small_tokenizer(template("qwen3_5_nothink")))
    assert prompt.endswith("</think>\n\n") and answer == row["messages"][1]["content"] + END


@pytest.mark.parametrize("exchanges", [2, 12])
def test_a_prompt_that_depends_on_what_a_message_says_is_followed(exchanges):
    ending = "{{ '<think></think>' if add_generation_prompt and '/no_think' in messages[-1].content }}"
    tok = small_tokenizer(CHATML + ending)
    texts = [text for n in range(exchanges) for text in (f"Q{n}" + " /no_think" * (n == exchanges // 2), f"A{n}")]
    examples = prepare([chat(*texts)], tok).dataset
    assert [run for example in examples for run in trained_runs(example, tok)] == [
        f"{text}{END}" for text in texts[1::2]
    ]
    assert f"assistant\n<think></think>A{exchanges // 2}{END}" in tok.decode(examples[0]["input_ids"])


def test_without_unrolling_a_chat_stays_one_example_and_the_report_says_what_that_costs():
    with pytest.warns(DataWarning, match="doesn't follow the prompt that it has at inference"):
        runs = trained([chat("1", "A", "2", "B")], tokenizer("qwen3_5_nothink"), unroll_reasoning=False)
    assert runs == [[f"A{END}", f"B{END}"]]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (template("glm4moe"), [["\n<think></think>\nA<|user|>", "\n<think></think>\nB<|user|>"]]),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}", [[" A<|eos|>"], [" B<|eos|>"]]),
        (CHATML.replace("{{ m.content }}", "{% if m.role == 'user' %}{{ m.content }}{% else %}{% generation %}{{ m.content }}{% endgeneration %}{% endif %}"), [[f"A{END}", f"B{END}"]]),
    ],
    ids=["only once more follows", "never", "outside its tags"],
)  # fmt: skip
def test_every_trained_turn_ends_in_a_stop_however_the_template_writes_it(source, expected):
    assert trained([chat("1", "A", "2", "B")], small_tokenizer(source)) == expected


def test_two_answers_in_a_row_each_stop_before_the_next_header():
    row = {"messages": [say("user", "Q"), say("assistant", "A"), say("assistant", "B")]}
    runs = sum(trained([row], small_tokenizer(template("glm4moe"))), [])
    assert runs == [f"\n<think></think>\n{text}<|user|>" for text in "AB"]


def test_an_answer_that_ends_in_its_stop_has_one():
    assert trained([chat("1", f"A{END}\n", "2", f"B{END}{END}")], tokenizer()) == [[f"A{END}", f"B{END}"]]


def test_a_control_token_in_an_answer_is_text_and_a_token_that_the_user_added_is_not():
    tok = chatml_tokenizer()
    tok.add_tokens(["<|port|>"], special_tokens=True)
    answer = f"Write {END} or <|im_start|> <|port|> here"
    [example] = prepare([chat(f"Is {END} one?", answer)], tok).dataset
    targets = tok.convert_ids_to_tokens([label for label in example["labels"] if label >= 0])
    assert trained_runs(example, tok) == [answer + END]
    assert [token for token in targets if token.startswith("<|")] == ["<|port|>", END]
    prompt = tok.apply_chat_template([say("user", f"Is {END} one?")], add_generation_prompt=True)["input_ids"]
    assert example["input_ids"][: len(prompt)] == prompt


@pytest.mark.parametrize(
    ("name", "row", "event"),
    [
        ("deepseekv3_v5", {"messages": [say("user", "Q"), say("assistant", "", tool_calls=[call({})])], "tools": [TIDE]}, "tools"),
        ("qwen2_5", reasoned(), "reasoning"),
        ("deepseek_r1_distill_v2", chat("Tide?", "<think>Hm.</think>Dawn."), "reasoning"),
        ("gemma", chat("Tide?", "Dawn.", system="Be brief."), "system"),
    ],
)  # fmt: skip
@pytest.mark.parametrize("answers_only", [None, False])
def test_what_the_template_never_writes_is_refused_unless_the_user_goes_on(name, row, event, answers_only):
    tok = small_tokenizer(template(name))
    with pytest.raises(DataError, match=f"never writes .*{event}.*chat_template_path.*on_unrendered"):
        prepare(load_data([row]), tok, assistant_only_loss=answers_only)
    report = prepare(load_data([row]), tok, assistant_only_loss=answers_only, on_unrendered="omit").report
    assert list(report.events) == [f"{event}_not_rendered"]


def test_tools_that_the_system_prompt_describes_are_not_missing():
    row = chat("Tide?", "Dawn.", system="You may call tide(port).") | {"tools": [TIDE]}
    assert not prepare([row], tokenizer("qwen2")).report.events


def test_documents_reach_a_template_that_reads_them_and_are_named_otherwise():
    rows = [chat("Tide?", "Dawn.") | {"documents": [{"text": text}]} for text in ("High", "Low")]
    tok = small_tokenizer("{% for d in documents or [] %}[{{ d.text }}]{% endfor %}" + CHATML)
    assert [tok.decode(ids).partition("<")[0] for ids in prepare(rows, tok).dataset["input_ids"]] == ["[High]", "[Low]"]
    assert prepare(rows, small_tokenizer(CHATML)).report.unused == {"the column 'documents'": 2}


def test_reasoning_in_the_content_goes_into_the_block_that_a_template_always_writes():
    block = "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    tok = small_tokenizer(CHATML.replace("{{ m.content }}", block).replace("assistant\n", "assistant\n<think>"))
    assert trained([chat("Q", "<think>R</think>A")], tok) == [[f"R</think>A{END}"]]


def test_an_answer_without_its_usual_header_gets_its_prompt():
    tok = small_tokenizer(template("nemotron_3_nano"))
    prompt, answer = split_at_the_answer(chat("Q", "Use the <think> tag."), tok)
    assert prompt.endswith("assistant\n<think>\n") and answer == f"</think>\nUse the <think> tag.{END}"
    greeting = {"messages": [say("system", "S"), say("assistant", "Hello."), *chat("Q", "A")["messages"]]}
    runs = sum(trained([greeting], small_tokenizer(template("deepseekv3_v5"))), [])
    assert runs == [f"Hello.{EOS}", f"A{EOS}"]


def test_a_stop_token_that_the_template_never_writes_is_text_too():
    tok = tokenizer("llama3_1")
    [example] = prepare([chat("Q", "a <|end_of_text|> b <|eom_id|> c")], tok).dataset
    assert [label for label in example["labels"] if label >= 128_000] == [tok.eos_token_id]


def test_an_empty_system_prompt_is_no_loss():
    assert not prepare([chat("Q", "A", system="")], small_tokenizer(template("gemma"))).report.events


def test_one_exchange_that_would_unroll_without_bound_is_refused():
    loop = [say("assistant", "", tool_calls=[call({})]), say("tool", "R")] * 130
    row, tok = load_data([{"messages": [say("user", "Q"), *loop]}]), small_tokenizer(template("glm5"))
    with pytest.raises(DataError, match="one exchange has 130 answers.*unroll_reasoning=False"):
        prepare(row, tok)
    assert prepare(row, tok, unroll_reasoning=False).report.examples == 1
