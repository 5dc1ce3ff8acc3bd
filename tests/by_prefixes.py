"""A slow reference for labels: render each prefix of a chat with its generation prompt, and see what comes next."""

import json
import re
from contextlib import suppress

from helpers import TIDE, call, say

from trl_ext.core.settings import Settings
from trl_ext.dialects.canonical import Chat
from trl_ext.render.spans.renderer import Renderer

MARK = re.compile(r"(?:Rules|Query|Result|Thought|Reply|Port)\d+|Tide table")
UNIT = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]|\w+|\S")
# What models are served with, how they mark reasoning and what switches it on. Only the test knows these.
STOPS = """<|im_end|> <|eot_id|> <|eom_id|> <|eos|> <|end_of_text|> <|end|> <|return|> <|call|> <end_of_turn> <turn|>
<|tool_response> <｜end▁of▁sentence｜> <|message_sep|> <sep> <SPECIAL_12> <|assistant_end|> <|tools_suffix|> <|user|>
<|observation|> <|END_OF_TURN_TOKEN|> </s> <|endoftext|> <|eot|> <|eom|> <|content_model_end_sampling|> </assistant>
<end_of_utterance>""".split()  # noqa: SIM905
OPENINGS = {"<|START_OF_TURN_TOKEN|>"}  # of a turn, under a template that may leave the one before it open
BLOCKS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>": "<channel|>"}
THINKING_ON = {"enable_thinking": True, "thinking": True}


def _calls(number, count=1, text=""):
    return say(
        "assistant",
        text,
        tool_calls=[call({"port": f"Port{number}{n}"}, id=f"call000{number}{n}") for n in range(count)],
    )


def _result(number, n=0, wrap=str):
    return say("tool", wrap(f"Result{number}{n}"), name="tide", tool_call_id=f"call000{number}{n}")


def _reasoned(messages):
    return [m | {"reasoning_content": f"Thought{n}"} if m["role"] == "assistant" else m for n, m in enumerate(messages)]


_SYSTEM = [say("system", "Rules0")]
_ONE, _TWO = ([say("user", f"Query{n}"), say("assistant", f"Reply{n}")] for n in (1, 2))
_TURNS = (("user", "Query"), ("assistant", "Reply"))
_LOOP = [_ONE[0], _calls(1), _result(1), _ONE[1], *_TWO]
CHATS = {
    "plain": Chat(_ONE + _TWO),
    "system": Chat(_SYSTEM + _ONE + _TWO),
    "reasoning": Chat(_reasoned(_ONE + _TWO)),
    "reasoning in the last turn alone": Chat(_ONE + _reasoned(_TWO)),
    "thinking off": Chat(_ONE + _TWO, None, dict.fromkeys(THINKING_ON, False)),
    "thinking on": Chat(_ONE + _TWO, None, THINKING_ON),
    "ends in a question": Chat(_ONE + _TWO[:1]),
    "ten exchanges": Chat([say(role, f"{word}{n}") for n in range(10) for role, word in _TURNS]),
    "unused tools": Chat(_ONE + _TWO, [TIDE]),
    "tools": Chat(_LOOP, [TIDE]),
    "system and tools": Chat(_SYSTEM + _LOOP, [TIDE]),
    "reasoning and tools": Chat(_reasoned(_LOOP), [TIDE]),
    "ends in a call": Chat([*_ONE, _TWO[0], _calls(1)], [TIDE]),
    "a call after a call": Chat([*_LOOP[:3], _calls(2), _result(2), _ONE[1]], [TIDE]),
    "parallel calls": Chat([_ONE[0], _calls(1, 2), _result(1), _result(1, 1), _ONE[1]], [TIDE]),
    "an object as the result": Chat([*_LOOP[:2], _result(1, wrap=lambda at: {"ok": True, "at": at}), _ONE[1]], [TIDE]),
}


def _render(tokenizer, messages, tools, **options):
    as_text = [m if isinstance(m["content"], str) else m | {"content": json.dumps(m["content"])} for m in messages]
    with suppress(Exception):  # one that writes an object as JSON is given the object
        as_given = tokenizer.apply_chat_template(messages, tools, tokenize=False, **options)
        as_text = messages if '{"ok": true' in as_given else as_text
    try:
        text = tokenizer.apply_chat_template(as_text, tools, tokenize=False, **options)
    except TypeError:  # it wants the arguments as text
        as_text = json.loads(re.sub(r'\{"port": "\w+"\}', lambda found: json.dumps(found[0]), json.dumps(as_text)))
        text = tokenizer.apply_chat_template(as_text, tools, tokenize=False, **options)
    return re.sub(r"\{'port': '(\w+)'\}", r'{"port": "\1"}', text)  # a model is given JSON, never Python


def _written(prompt, text, before, answer, stops):
    """What `text` has behind `prompt`, through the first stop that follows the answer's last word."""
    given, units = (UNIT.findall(whole.rpartition(MARK.findall(str(before))[-1])[2]) for whole in (prompt, text))
    # A turn that only the prompt has begins as the header does, so the header is matched from its end.
    while given and units and given[0] == units[0] and given[0] not in OPENINGS:
        given, units = given[1:], units[1:]
    # A template may forget to close a message, and still write the header.
    units = next((units[size:] for size in range(len(given), 1, -1) if units[:size] == given[-size:]), units)
    last = max((at for at, unit in enumerate(units) if unit in MARK.findall(str(answer))), default=0)
    units = units[: next((at for at in range(last, len(units)) if units[at] in OPENINGS), len(units))]
    return units[: next((at + 1 for at in range(last, len(units)) if units[at] in stops), len(units))]


def _without_blocks(units):
    marks = {*BLOCKS, *BLOCKS.values(), "thought"}
    return [unit for unit in units if unit not in marks and not unit.startswith("Thought")]


def assert_labels_are_the_references(tokenizer, chat, stops=STOPS):
    """Each answer is trained once, behind its very prompt, outside any open reasoning block, and through a stop.

    Apart from that block and white space, it is what the template writes for it, at that or any later point.
    """
    messages, has_reasoning = chat.messages, "Thought" in str(chat.messages)
    options = chat.template_kwargs or (THINKING_ON if has_reasoning else {})
    examples = Renderer(tokenizer, Settings()).render(chat)
    ours = [(e.text[:start], e.text[start:end]) for e in examples for start, end in e.spans]
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    assert len(ours) == len(answers)
    assert not any("{'" in example.text.partition("Query1")[2] for example in examples), "Python's spelling"
    for index, (context, span) in zip(answers, ours, strict=True):
        prompt = _render(tokenizer, messages[:index], chat.tools, add_generation_prompt=True, **options)
        assert context.startswith(prompt)
        assert context == prompt or re.search(r"{%-? *generation", tokenizer.chat_template)
        assert set(MARK.findall(span)) == set(MARK.findall(str(messages[index])))

        turn = context.rpartition(MARK.findall(str(messages[index - 1]))[-1])[2] + span
        reply = re.search(r"Reply|Port", turn).start()
        for opening, closing in BLOCKS.items():
            assert turn[:reply].count(opening) in (turn[:reply].count(closing), 0) and turn.count(closing) <= 1
        if thought := re.search("Thought", turn):
            assert not any(closing in turn[: thought.start()] for closing in BLOCKS.values())

        units = UNIT.findall(span)
        assert units[-1] in stops or ("tool_calls" in messages[index] and units[-1].startswith("</"))
        texts = [
            _render(tokenizer, messages[:end], chat.tools, **options) for end in range(index + 1, len(messages) + 1)
        ]
        forms = [_written(context, text, messages[index - 1], messages[index], stops) for text in texts]
        forms = [_without_blocks(form) for form in forms]
        if any(opening in turn[: -len(span)] and closing in span for opening, closing in BLOCKS.items()):
            forms += [
                form[len(form) - len(_without_blocks(units)) :] for form in forms
            ]  # less a header inside the block
        assert _without_blocks(units) in forms or (_without_blocks(units[:-1]) in forms and forms[0][-1] not in stops)
    return examples


def lacks_something(tokenizer, conversation):
    """Whether the template fails on the chat, or has some part of it in none of its renderings."""
    messages = conversation.messages
    try:
        texts = [
            _render(tokenizer, messages[:end], conversation.tools, **THINKING_ON) for end in range(2, len(messages) + 1)
        ]
    except Exception:
        return True
    return not set(MARK.findall(str(conversation))) <= set(MARK.findall("".join(texts)))
