"""TRL's SFTTrainer with LoRA, and its gradient checkpointing left on: python examples/trl_sft.py [MODEL] [BUDGET]"""

import sys
from pydoc_data.topics import topics

import datasets
import peft
import torch
import transformers
import trl

import planner

name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
budget = sys.argv[2] if sys.argv[2:] else "800MiB"

model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
model = planner.torch.apply(model, budget=budget)  # the one line. The trainer may add its adapters afterwards.

short_run = {"max_steps": 4, "per_device_train_batch_size": 1, "max_length": 256, "save_strategy": "no"}
config = trl.SFTConfig(**short_run, bf16=torch.cuda.is_available(), report_to=[])
pages = datasets.Dataset.from_dict({"text": list(topics.values())})  # of Python's own help
trl.SFTTrainer(model, config, train_dataset=pages, peft_config=peft.LoraConfig(task_type="CAUSAL_LM")).train()
print(planner.torch.report(model))
