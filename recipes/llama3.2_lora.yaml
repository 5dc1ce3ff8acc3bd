# accelerate launch --config_file recipes/accelerate/ddp.yaml -m trl_ext train --config recipes/llama3.2_lora.yaml
#
# LoRA on Llama 3.2 for chat, with a copy of the model on each GPU.
# Predicted, not measured: 18.8 GiB on each of eight GPUs of 24, with gradient checkpointing on half of the layers.

model_name_or_path: meta-llama/Llama-3.2-3B-Instruct
dtype: bfloat16
dataset_name: trl-lib/Capybara
output_dir: outputs/llama3.2_lora

packing: true
max_length: 4096
overlong_strategy: split_turns

use_peft: true
lora_r: 32
lora_alpha: 64
lora_target_modules: all-linear
learning_rate: 2.0e-4
num_train_epochs: 2
per_device_train_batch_size: 1
lr_scheduler_type: cosine
warmup_steps: 0.03
logging_steps: 5
