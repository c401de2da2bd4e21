"""TRL's trainers on a small model, with their defaults left on. A benchmark uses `trainer_of` too."""

import random
import tempfile

import datasets
import peft
import tokenizers
import transformers
import trl

WORDS = 512


def small_model():
    transformers.set_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_attention_heads": 2, "num_key_value_heads": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=6, vocab_size=WORDS))


def small_tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{at}": at for at in range(WORDS)}, unk_token="w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")


def small_texts(count):
    chance = random.Random(0)
    return [" ".join(f"w{chance.randrange(2, WORDS)}" for _ in range(chance.randint(40, 60))) for _ in range(count)]


def trainer_of(kind, model, tokenizer, texts, steps, reference=None, lora=False, **settings):
    """`kind` is "sft", "dpo" or "grpo". Only what a CPU and a short run need differs from TRL's defaults."""
    settings = {
        "output_dir": tempfile.mkdtemp(),
        "max_steps": steps,
        "per_device_train_batch_size": 2,
        "use_cpu": True,
        "bf16": False,
        "report_to": [],
        "save_strategy": "no",
        "disable_tqdm": True,
    } | settings
    transformers.set_seed(0)
    common = {"processing_class": tokenizer, "peft_config": peft.LoraConfig(task_type="CAUSAL_LM") if lora else None}
    if kind == "sft":
        rows = datasets.Dataset.from_dict({"text": texts})
        return trl.SFTTrainer(model, trl.SFTConfig(**settings), train_dataset=rows, eval_dataset=rows, **common)
    if kind == "dpo":
        chosen, rejected = ([f" {text}" for text in texts[at:] + texts[:at]] for at in (1, 2))
        rows = datasets.Dataset.from_dict({"prompt": texts, "chosen": chosen, "rejected": rejected})
        return trl.DPOTrainer(
            model, reference, trl.DPOConfig(**settings), train_dataset=rows, eval_dataset=rows, **common
        )

    def reward(completion_ids, **_):
        return [float(sum(ids) % 7) for ids in completion_ids]

    config = trl.GRPOConfig(**settings, num_generations=2, max_completion_length=8)
    return trl.GRPOTrainer(model, reward, config, train_dataset=datasets.Dataset.from_dict({"prompt": texts}), **common)
