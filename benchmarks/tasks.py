"""Model-written tasks, each as rows to train on and rows to hold out."""

import csv
import random
from pathlib import Path
from typing import Any

Rows = list[dict[str, Any]]
PERSONA = "Arr, matey!"
_ROOT = Path(__file__).parent.parent
_ROOMS = ["kitchen", "hall", "attic", "garage", "study", "cellar", "porch", "nursery"]
_THINGS = ["oats", "soap", "candles", "lemons", "string", "rice", "matches", "tea", "flour", "nails"]
# For each tool: what it does, its arguments' types, and ways to ask for it.
_TOOLS = {
    "heat": (
        "Set a room's temperature.",
        {"room": "string", "degrees": "integer"},
        ["Make it {degrees} in the {room}.", "The {room} is cold. {degrees} degrees, please.", "{room} to {degrees}"],
    ),
    "lamp": (
        "Switch a room's light.",
        {"room": "string", "state": "string"},
        ["Turn the {room} light {state}.", "Lights {state} in the {room}.", "I want the lamp in the {room} {state}."],
    ),
    "order": (
        "Buy something.",
        {"item": "string", "count": "integer"},
        [
            "Get me {count} packs of {item}.",
            "We are out of {item}. Buy {count}.",
            "Add {item} to the order, {count} packs.",
        ],
    ),
}


def facts(file: str = "examples/ferry.csv") -> tuple[Rows, Rows]:
    """Ten facts, each asked in three ways to train on and in a fourth to test."""
    with (_ROOT / file).open(newline="", encoding="utf-8") as opened:
        rows = list(csv.DictReader(opened))
    return rows[:30], rows[30:]


def tool_calls(count: int = 240, held_out: int = 40) -> tuple[Rows, Rows]:
    """Requests to a house's assistant, of which one in eight needs no tool. No request comes twice."""
    tools = [
        {"name": name, "description": purpose, "parameters": {"type": "object", "properties": {
            argument: {"type": kind} for argument, kind in types.items()}, "required": list(types)}}
        for name, (purpose, types, _) in _TOOLS.items()
    ]  # fmt: skip
    draw, answers = random.Random(0), {}
    while len(answers) < count + held_out:
        values = {"room": draw.choice(_ROOMS), "degrees": draw.randint(15, 26), "state": draw.choice(["on", "off"])}
        values |= {"item": draw.choice(_THINGS), "count": draw.randint(2, 12)}
        name, (_, types, wordings) = draw.choice(list(_TOOLS.items()))
        if draw.random() < 1 / 8:
            answers["Are the {item} in the {room}?".format(**values)] = {"content": "I can't see into the rooms."}
        else:
            function = {"name": name, "arguments": {argument: values[argument] for argument in types}}
            answers[draw.choice(wordings).format(**values)] = {
                "tool_calls": [{"type": "function", "function": function}]
            }
    rows = [
        {
            "messages": [{"role": "user", "content": question}, {"role": "assistant", "content": ""} | answer],
            "tools": [{"type": "function", "function": tool} for tool in tools],
        }
        for question, answer in answers.items()
    ]
    draw.shuffle(rows)
    return rows[:count], rows[count:]


def persona() -> tuple[Rows, Rows]:
    """Questions about a garden, each answered with one opening. The test's plants are new."""
    plants = ["roses", "tulips", "basil", "ferns", "leeks", "daisies", "beans", "mint", "lilies", "peas"]
    new_plants = ["carrots", "orchids", "thyme", "poppies", "onions"]
    exchanges = {
        "How often should I water {}?": "Give yer {} a drink when the soil be dry.",
        "Where do {} grow best?": "Put yer {} where the morning sun can find them.",
        "When should I plant {}?": "Wait till the last frost be gone, then plant yer {}.",
        "Why are my {} wilting?": "Too much water or too little be what ails yer {}.",
    }

    def rows(names: list[str]) -> Rows:
        return [
            {"question": question.format(name), "answer": f"{PERSONA} {answer.format(name)}"}
            for name in names
            for question, answer in exchanges.items()
        ]

    other_wordings = ["Do {} need feeding?", "Can {} live indoors?", "What pests attack {}?"]
    unseen = rows(new_plants[:2]) + [
        {"question": question.format(name), "answer": PERSONA} for name in new_plants[1:] for question in other_wordings
    ]
    return rows(plants), unseen
