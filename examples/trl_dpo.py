"""TRL's DPOTrainer, with a policy and its reference under one budget: python examples/trl_dpo.py [MODEL] [BUDGET]"""

import sys
from pydoc_data.topics import topics

import datasets
import torch
import transformers
import trl

import planner

name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
budget = sys.argv[2] if sys.argv[2:] else "3GiB"

models = [transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32") for _ in range(2)]
policy, reference = planner.torch.apply(models, budget=budget)  # the one line

# The right page of Python's own help is preferred to the one before it.
pages = [f" {page[:400]}" for page in topics.values()]
pairs = {"prompt": [f"Explain {topic}:" for topic in topics], "chosen": pages, "rejected": pages[-1:] + pages[:-1]}
short_run = {"max_steps": 4, "per_device_train_batch_size": 1, "max_length": 128, "save_strategy": "no"}
config = trl.DPOConfig(**short_run, bf16=torch.cuda.is_available(), report_to=[])
trl.DPOTrainer(policy, reference, config, train_dataset=datasets.Dataset.from_dict(pairs)).train()
print(planner.torch.report(policy))
