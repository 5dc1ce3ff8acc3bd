"""Weighted chats, and their loss by the formula from plain logits."""

import torch
from helpers import chat, trainer
from torch.nn.functional import cross_entropy
from vocabularies import chatml_tokenizer, tiny_model


def weighted_chats(key="weight"):
    rows = []
    for n in range(8):
        row = chat(f"Q{n}", "A" * (1 + n * 3), "And?", "B" * (9 - n), system="S")
        row["messages"][2][key], row["messages"][3][key] = (0.5, 0, 2, 1)[n % 4], (1, 3)[n % 2]
        rows.append(row | {"w": (0.25, 1, 4)[n % 3], "origin": "ab"[n < 3]})
    return rows


def new_model():
    return tiny_model(chatml_tokenizer(), "llama", initializer_range=0.3)


def formula(rows, *, weight_column=None, prompt_loss_weight=0, loss_reduction="token", assistant_only_loss=True, **_):
    tok, model, parts = chatml_tokenizer(), new_model(), []
    for row in rows:
        ids, weights, prompt = [], [], prompt_loss_weight if assistant_only_loss else 1
        for message in row["messages"]:
            weight, is_answer = message.get("weight", 1), message["role"] == "assistant"
            head, body = f"<|im_start|>{message['role']}\n", message["content"]
            pieces = (
                [(head, prompt), (body + "<|im_end|>", weight)]
                if is_answer
                else [(head, prompt), (body, weight * prompt), ("<|im_end|>", prompt)]
            )
            for text, factor in [*pieces, ("\n", prompt)]:
                ids += (tokens := tok.encode(text))
                weights += [factor] * len(tokens)
        with torch.no_grad():
            losses = cross_entropy(model(torch.tensor([ids])).logits[0, :-1], torch.tensor(ids[1:]), reduction="none")
        parts.append(
            (
                row[weight_column] if weight_column else 1,
                float(losses @ torch.tensor(weights[1:]).float()),
                sum(weights[1:]),
            )
        )
    if loss_reduction == "example":
        parts = [(row_weight, loss / weight, 1) for row_weight, loss, weight in parts]
    return sum(w * loss for w, loss, _ in parts) / sum(w * weight for w, _, weight in parts)


KINDS = {
    "message": {},
    "message, every token": {"assistant_only_loss": False},
    "row": {"weight_column": "w"},
    "prompt": {"prompt_loss_weight": 0.1},
    "example": {"loss_reduction": "example"},
    "all": {"weight_column": "w", "prompt_loss_weight": 0.1, "loss_reduction": "example"},
}


def first_step(rows, **options):
    """The logs of one step of SGD on all rows, with the evaluation of the weights before it."""
    options = {
        "assistant_only_loss": True,
        "max_steps": 1,
        "logging_steps": 1,
        "optim": "sgd",
        "per_device_eval_batch_size": 3,
    } | options
    built = trainer(rows, model=new_model(), eval_rows=rows, **options)
    evaluated = built.evaluate()
    built.train()
    return built.state.log_history[0] | evaluated
