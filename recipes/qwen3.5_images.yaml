# trl-ext train --config recipes/qwen3.5_images.yaml
#
# LoRA on chats with images, packed. The vision tower stays frozen. Qwen's processor needs: pip install '.[vision]'

model_name_or_path: Qwen/Qwen3.5-4B
dtype: bfloat16
dataset_name: trl-lib/llava-instruct-mix
output_dir: outputs/qwen3.5_images

# Qwen counts these in pixels, at 1,024 to a token: an image gets 64 to 1,024 tokens. The export keeps the setting.
processor_init_kwargs:
  size: {shortest_edge: 65536, longest_edge: 1048576}
packing: true

use_peft: true
lora_r: 16
lora_alpha: 32
lora_target_modules: all-linear
learning_rate: 1.0e-4
num_train_epochs: 1
per_device_train_batch_size: 1
gradient_accumulation_steps: 8
lr_scheduler_type: cosine
warmup_steps: 0.03
logging_steps: 5
