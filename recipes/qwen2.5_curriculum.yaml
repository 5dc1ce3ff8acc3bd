# trl-ext train --config recipes/qwen2.5_curriculum.yaml
#
# A curriculum: rows reach the optimizer in the order in which they are stored. GSM8K stands in for your data;
# sort that from easy to hard and pass it as --dataset_name.
# Predicted, not measured: 19.6 GiB on a GPU of 24, without gradient checkpointing.

model_name_or_path: Qwen/Qwen2.5-1.5B-Instruct
dtype: bfloat16
num_processes: 1
dataset_name: openai/gsm8k
dataset_config: main
output_dir: outputs/qwen2.5_curriculum

packing: true
packing_strategy: sequential
max_length: 2048

use_peft: true
lora_r: 16
lora_alpha: 32
lora_target_modules: all-linear
learning_rate: 1.0e-4
num_train_epochs: 1
per_device_train_batch_size: 2
lr_scheduler_type: cosine
warmup_steps: 0.03
logging_steps: 5
