"""LoRA-tune SmolLM2 on ferry.csv, 40 model-written questions about an invented ferry line."""

from pathlib import Path

from peft import LoraConfig

from trl_ext import SFTConfig, SFTTrainer, load_data

QUESTION = "May my dog come along?"  # not worded like any row of the file

trainer = SFTTrainer(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    SFTConfig(
        "outputs/quickstart",
        packing=True,
        max_length=256,
        per_device_train_batch_size=1,
        num_train_epochs=8,
        learning_rate=1e-3,
        activation_checkpointing=False,
        logging_strategy="epoch",
    ),
    train_dataset=load_data(Path(__file__).parent / "ferry.csv"),
    peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
)


def answer() -> str:
    model, tokenizer = trainer.model.eval(), trainer.processing_class
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(model.device)
    output = model.generate(**prompt, max_new_tokens=40, do_sample=False)
    return tokenizer.decode(output[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


print(trainer.data_reports["train"])
before = answer()
trainer.train()
trainer.save_model()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
print(f"\nLoss:     {losses[0]:.2f} in the first epoch, {losses[-1]:.2f} in the last")
print(f"Question: {QUESTION}\nBefore:   {before}\nAfter:    {answer()}")
print(f"The adapter and data_report.json are in {trainer.args.output_dir}")
