# accelerate launch --config_file recipes/accelerate/one_gpu.yaml -m trl_ext train --config recipes/llama3.1_qlora.yaml
#
# QLoRA on Llama 3.1 8B: 4-bit weights, for a single GPU. Needs `pip install ".[qlora]"`.
# Predicted, not measured: 22.6 GiB on a GPU of 24, with gradient checkpointing on a quarter of the layers.

model_name_or_path: meta-llama/Llama-3.1-8B-Instruct
dtype: bfloat16
load_in_4bit: true
use_bnb_nested_quant: true
dataset_name: trl-lib/Capybara
output_dir: outputs/llama3.1_qlora

packing: true
max_length: 2048
overlong_strategy: split_turns

use_peft: true
lora_r: 16
lora_alpha: 32
lora_target_modules: all-linear
learning_rate: 2.0e-4
num_train_epochs: 1
per_device_train_batch_size: 1
gradient_accumulation_steps: 8
lr_scheduler_type: cosine
warmup_steps: 0.03
logging_steps: 5
