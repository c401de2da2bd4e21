"""A LoRA fine-tune with transformers' Trainer: python examples/lora_trainer.py [MODEL] [BUDGET]"""

import sys
from pydoc_data.topics import topics

import peft
import transformers

import planner

name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
budget = sys.argv[2] if sys.argv[2:] else "700MiB"

model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32", use_cache=False)
model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=16))
model = planner.torch.apply(model, budget=budget)  # the one line

# The pages of Python's own help. They differ in length, as most text does.
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
pages = tokenizer(list(topics.values()), truncation=True, max_length=384).input_ids
arguments = transformers.TrainingArguments(
    max_steps=10, per_device_train_batch_size=1, learning_rate=1e-3, logging_steps=1, save_strategy="no", report_to=[]
)
transformers.Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids} for ids in pages]).train()
print(planner.torch.report(model))
