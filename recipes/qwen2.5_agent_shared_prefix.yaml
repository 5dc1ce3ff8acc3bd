# trl-ext train --config recipes/qwen2.5_agent_shared_prefix.yaml
#
# Agent data, whose rows repeat a system prompt and a list of tools. Each pack computes those once.
# A step holds many examples, so look at the steps that `trl-ext check` shows before you set the epochs.
# Predicted, not measured: 17.7 GiB on a GPU of 24, with gradient checkpointing on all layers.

model_name_or_path: Qwen/Qwen2.5-7B-Instruct
dtype: bfloat16
num_processes: 1
dataset_name: llamafactory/glaive_toolcall_en
output_dir: outputs/qwen2.5_agent_shared_prefix

packing: true
packing_strategy: shared_prefix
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
lr_scheduler_type: cosine
warmup_steps: 0.03
logging_steps: 5
