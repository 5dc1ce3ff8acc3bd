# accelerate launch --config_file recipes/accelerate/ddp.yaml -m trl_ext train --config recipes/llama3.2_long_documents.yaml
#
# Continued pretraining on a stream of long documents. bfd_split spreads each over several packs, losing no text.
# Predicted, not measured: 38.7 GiB on each of eight GPUs of 40, without gradient checkpointing.

model_name_or_path: meta-llama/Llama-3.2-1B
dataset_name: HuggingFaceFW/fineweb-edu
dataset_config: sample-10BT
dataset_streaming: true
output_dir: outputs/llama3.2_long_documents

packing: true
packing_strategy: bfd_split
max_length: 4096

learning_rate: 2.0e-5
max_steps: 2000
per_device_train_batch_size: 2
gradient_accumulation_steps: 4
lr_scheduler_type: cosine
warmup_steps: 0.03
logging_steps: 5
