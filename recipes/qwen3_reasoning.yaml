# accelerate launch --config_file recipes/accelerate/zero3.yaml -m trl_ext train --config recipes/qwen3_reasoning.yaml
#
# Full tuning of Qwen3 on reasoning traces. Overlong traces are dropped, since a cut one never reaches its answer.
# Predicted, not measured: 38.6 GiB on each of eight GPUs of 40, with gradient checkpointing on all layers.

model_name_or_path: Qwen/Qwen3-8B
dataset_name: open-r1/Mixture-of-Thoughts
dataset_config: all
output_dir: outputs/qwen3_reasoning

packing: true
max_length: 16384
overlong_strategy: drop
on_bad_rows: drop

learning_rate: 2.0e-5
num_train_epochs: 1
per_device_train_batch_size: 1
gradient_accumulation_steps: 4
lr_scheduler_type: cosine
warmup_steps: 0.03
logging_steps: 5
