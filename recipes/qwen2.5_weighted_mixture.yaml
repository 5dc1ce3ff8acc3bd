# trl-ext train --config recipes/qwen2.5_weighted_mixture.yaml
#
# Two datasets, mixed by trained tokens, with the loss logged for each. Prompts count a little, and each example alike.
# Predicted, not measured: 22.4 GiB on a GPU of 24, without gradient checkpointing.

model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
dtype: bfloat16
num_processes: 1
datasets:
  - path: trl-lib/Capybara
  - path: openai/gsm8k
    name: main
output_dir: outputs/qwen2.5_weighted_mixture

source_shares: {Capybara: 0.8, gsm8k: 0.2}
on_duplicates: drop
prompt_loss_weight: 0.05
loss_reduction: example
eval_fraction: 0.02
packing: true
max_length: 4096
overlong_strategy: split_turns

use_peft: true
lora_target_modules: all-linear
learning_rate: 1.0e-4
num_train_epochs: 1
per_device_train_batch_size: 1
gradient_accumulation_steps: 4
logging_steps: 5
