"""Every template that TRL ships, edited and without its generation tags."""

import re

import pytest
from by_prefixes import CHATS, STOPS, THINKING_ON, assert_labels_are_the_references, lacks_something
from helpers import TIDE, call, chat, say
from transformers.utils.chat_template_utils import render_jinja_template
from vocabularies import NOT_FOR_TEXT, TEMPLATES, small_tokenizer, template

from trl_ext.core.settings import Settings
from trl_ext.dialects.canonical import Chat
from trl_ext.errors import BadRow
from trl_ext.render.spans.renderer import Renderer

NAMES = sorted({path.stem for path in TEMPLATES.glob("*.jinja") if not path.stem.endswith("_training")} - NOT_FOR_TEXT)
TAG = re.compile(r"\{%([-+]?)\s*(?:end)?generation\s*([-+]?)%\}")

CONVERSATIONS = {
    "one turn": Chat(chat("Query1", "Reply1")["messages"]),
    "two turns": Chat(chat("Query1", "Reply1", "Query2", "Reply2")["messages"]),
    "system": Chat(chat(" Query1\n", "\nReply1 ", "Query2", "Reply2", system="Rules0")["messages"]),
    "tools": Chat(
        [
            say("user", "Query1"),
            say("assistant", "", tool_calls=[call({"port": "Reply1"})]),
            say("tool", "Result1", name="tide", tool_call_id="call00001"),
            say("assistant", "Reply2"),
        ],
        [TIDE],
    ),
    "reasoning": Chat(
        [
            say("user", "Query1"),
            say("assistant", "Reply1", reasoning_content="Thought1"),
            say("user", "Query2"),
            say("assistant", "Reply2", reasoning_content="Thought2"),
        ]
    ),
}


def untagged(name):
    return small_tokenizer("{# edited #}" + TAG.sub(r"{%\1 set unused = 0 \2%}", template(name)))


def rendering(tokenizer, conversation, end=None, **options):
    """The template's own text, or None where it doesn't support the conversation."""
    options |= THINKING_ON if "Thought" in str(conversation) else {}
    try:
        text = tokenizer.apply_chat_template(conversation.messages[:end], conversation.tools, tokenize=False, **options)
    except Exception:
        return None
    return (
        text
        if set(re.findall(r"(?:Query|Reply|Result|Rules)\d", str(conversation.messages[:end])))
        <= set(re.findall(r"[A-Z][a-z]+\d", text))
        else None
    )


def spans_of(tokenizer, conversation):
    examples = Renderer(tokenizer, Settings(on_unrendered="omit")).render(conversation)
    return examples, [example.text[start:end] for example in examples for start, end in example.spans]


def test_there_are_templates_to_test():
    assert len(NAMES) > 50


@pytest.mark.parametrize("name", NAMES)
def test_each_answer_is_trained_once_behind_its_prompt_or_the_chat_is_refused(name):
    """`make templates` runs every chat."""
    tokenizer = untagged(name)
    tokenizer.add_tokens([stop for stop in STOPS if stop in tokenizer.chat_template], special_tokens=True)
    assert_labels_are_the_references(tokenizer, CHATS["plain"])
    for conversation in (CHATS[key] for key in ("system", "reasoning", "thinking off", "tools")):
        try:
            assert_labels_are_the_references(tokenizer, conversation)
        except BadRow:
            assert lacks_something(tokenizer, conversation)


def tagged_spans(tokenizer, conversation):
    [text], [spans] = render_jinja_template(
        [conversation.messages],
        conversation.tools,
        chat_template=tokenizer.chat_template,
        return_assistant_tokens_mask=True,
        **tokenizer.special_tokens_map,
    )
    return text, spans


@pytest.mark.parametrize(
    "name", [name for name in NAMES if (TEMPLATES / f"{name}_training.jinja").exists() or TAG.search(template(name))]
)
def test_spans_agree_with_the_tags_of_the_twin(name):
    """Where a twin writes another text than its original, it is compared with itself less its tags."""
    twin_name = name if TAG.search(template(name)) else f"{name}_training"
    twin, original, bare_twin = small_tokenizer(template(twin_name)), untagged(name), untagged(twin_name)
    for conversation in CONVERSATIONS.values():
        if rendering(original, conversation) is None or (twins_text := rendering(twin, conversation)) is None:
            continue
        tokenizer = original if rendering(original, conversation) == twins_text else bare_twin
        examples, _ = spans_of(tokenizer, conversation)
        text, theirs = tagged_spans(twin, conversation)
        if [example.text for example in examples] != [text]:
            continue  # the twin's one text lacks a prompt, and so has no counterpart
        ours = examples[0].spans
        in_ours = {at for start, end in ours for at in range(start, end)}
        in_theirs = {at for start, end in theirs for at in range(start, end)}
        for start, end in stretches(in_ours ^ in_theirs):
            assert why_the_rule_differs(tokenizer, conversation, text, start, end, ours), (
                text[start:end],
                start in in_ours,
                text,
            )
    assert_labels_are_the_references(twin, CHATS["plain"])


def stretches(positions):
    starts = sorted(at for at in positions if at - 1 not in positions)
    return zip(starts, sorted(at + 1 for at in positions if at + 1 not in positions), strict=True)


def why_the_rule_differs(tokenizer, conversation, text, start, end, ours):
    piece = text[start:end]
    answers = [index for index, message in enumerate(conversation.messages) if message["role"] == "assistant"]
    prompts = [rendering(tokenizer, conversation, index, add_generation_prompt=True) for index in answers]
    for (own_start, own_end), prompt in zip(ours, prompts, strict=True):
        if start == own_end and not piece.strip():
            return "whitespace behind the stop token is never written by the model"
        if start == own_end and piece.strip() == tokenizer.eos_token and end == len(text):
            return "the template ends the whole text with EOS, behind the token that stops the turn"
        if end == own_start and piece in prompt[-len(piece) - 40 :]:
            return "the twin trains part of the generation prompt, which the model is given"
        if (
            start == own_start
            and text[max(0, start - 12) : start] in prompt[-40:]
            and not prompt.endswith(text[start - 12 : end])
        ):
            return "the twin masks text that the generation prompt lacks, which the model has to write"
    return None
