# trl-ext train --config recipes/qwen3.5_packed.yaml
#
# LoRA on a hybrid model, packed. Its linear attention is kept within each document, with no extra kernel.
# Predicted, not measured: 21.0 GiB on a GPU of 24, with gradient checkpointing on all layers.

model_name_or_path: Qwen/Qwen3.5-4B
dtype: bfloat16
num_processes: 1
dataset_name: trl-lib/Capybara
output_dir: outputs/qwen3.5_packed

packing: true
max_length: 4096
overlong_strategy: split_turns

use_peft: true
lora_r: 16
lora_alpha: 32
lora_target_modules: all-linear
learning_rate: 1.0e-4
num_train_epochs: 1
per_device_train_batch_size: 1
gradient_accumulation_steps: 4
lr_scheduler_type: cosine
warmup_steps: 0.03
logging_steps: 5
