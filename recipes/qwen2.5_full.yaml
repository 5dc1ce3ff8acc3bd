# accelerate launch --config_file recipes/accelerate/fsdp2.yaml -m trl_ext train --config recipes/qwen2.5_full.yaml
#
# Full tuning of Qwen2.5 on multi-turn chats, sharded over eight GPUs. Long chats are cut between exchanges.
# Predicted, not measured: 38.4 GiB on each of eight GPUs of 40, with gradient checkpointing on three quarters of the layers.

model_name_or_path: Qwen/Qwen2.5-7B-Instruct
dataset_name: trl-lib/Capybara
output_dir: outputs/qwen2.5_full

packing: true
max_length: 4096
overlong_strategy: split_turns
eval_fraction: 0.02
eval_strategy: epoch
per_device_eval_batch_size: 1

learning_rate: 1.0e-5
num_train_epochs: 2
per_device_train_batch_size: 1
gradient_accumulation_steps: 2
lr_scheduler_type: cosine
warmup_steps: 0.03
logging_steps: 5
