# trl-ext train --config recipes/qwen2.5_tools_lora.yaml
#
# Tool calling with LoRA on one GPU. Calls and answers are trained; tool results are not.
# Predicted, not measured: 23.3 GiB on a GPU of 24, with gradient checkpointing on all layers.

model_name_or_path: Qwen/Qwen2.5-7B-Instruct
dtype: bfloat16
num_processes: 1
dataset_name: llamafactory/glaive_toolcall_en
output_dir: outputs/qwen2.5_tools_lora

packing: true
max_length: 4096
overlong_strategy: split_turns
on_bad_rows: drop

use_peft: true
lora_r: 16
lora_alpha: 32
lora_target_modules: all-linear
learning_rate: 1.0e-4
num_train_epochs: 3
per_device_train_batch_size: 1
gradient_accumulation_steps: 4
lr_scheduler_type: cosine
warmup_steps: 0.03
logging_steps: 5
