"""A task that a tiny model learns in a second: the first word of a ticket decides its team."""

import csv

from helpers import chat, config, dataset
from saved_runs import save_base
from vocabularies import chatml_tokenizer, tiny_model

import trl_ext

TEAMS = {"fare": "Billing", "dog": "=pets", "late": "lost time"}
LEARNING = {"use_peft": False, "learning_rate": 1e-2, "max_steps": 60, "per_device_train_batch_size": 8}
TEMPLATES = {"prompt": "T: {text}", "answer": "{team}"}


def tickets(numbers):
    return [{"id": f"{n:03}", "text": f"{word * 3} {n}", "team": team} for n in numbers for word, team in TEAMS.items()]


def save_csv(name, rows):
    with open(name, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return name


def read_csv(name):
    with open(name, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def train(rows, **options):
    return trl_ext.train(save_base(), save_csv("tickets.csv", rows), output_dir="run", **TEMPLATES | LEARNING | options)


def judged(kind=trl_ext.SFTTrainer, given=None, dropout=0, **options):
    """Train with the metric at each evaluation, on enough held-out rows for two batches of answers."""
    tok = chatml_tokenizer()
    rows, held_out = (dataset([chat(row["text"], row["team"]) for row in tickets(n)]) for n in (range(8), range(8, 32)))
    schedule = {"max_steps": 24, "eval_strategy": "steps", "eval_steps": 8, "per_device_eval_batch_size": 36}
    args = config(**{"metric": "auto", "learning_rate": 1e-2, "per_device_train_batch_size": 8} | schedule | options)
    trainer = kind(tiny_model(tok, "llama", attention_dropout=dropout), args, None, rows, held_out, tok, **given or {})
    trainer.train()
    return trainer


def logged(trainer, *names):
    return [[entry[f"eval_{name}"] for name in names] for entry in trainer.state.log_history if "eval_loss" in entry]
