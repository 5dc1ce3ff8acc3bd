# trl-ext train --config recipes/smollm2_base_borrowed_template.yaml
#
# A base model under its instruct variant's template. The base never learned that template's stop token, so the
# token's row of the embedding is trained with the adapter. `trl-ext export` then writes a model that stops.
# Predicted, not measured: 11.3 GiB on a GPU of 24, without gradient checkpointing.

model_name_or_path: HuggingFaceTB/SmolLM2-135M
chat_template_path: HuggingFaceTB/SmolLM2-135M-Instruct
num_processes: 1
dataset_name: trl-lib/Capybara
output_dir: outputs/smollm2_base_borrowed_template

max_length: 2048
overlong_strategy: split_turns

use_peft: true
lora_target_modules: all-linear
learning_rate: 1.0e-3
num_train_epochs: 1
per_device_train_batch_size: 4
logging_steps: 10
