"""Fine-tune distilgpt2 on the Python manual with Hugging Face's Trainer, on a CPU or a GPU.

It knows nothing of Leverbook. Its mistake is a common one: it pads every text to the greatest
length that it allows, where the longest in the batch would do.
"""

import argparse
import tempfile
from pydoc_data.topics import topics

from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
parser.add_argument("--padding", choices=["max_length", "longest"], default="max_length")
parser.add_argument("--length", type=int, default=64)
parser.add_argument("--batch", type=int, default=2)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--steps", type=int, default=40)
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
tokenizer.pad_token = tokenizer.eos_token
lines = [line.strip() for text in topics.values() for line in text.splitlines() if len(line) > 40]
padding = arguments.padding if arguments.padding == "max_length" else False
data = [
    tokenizer(line, padding=padding, truncation=True, max_length=arguments.length)
    for line in lines[:2000]
]
with tempfile.TemporaryDirectory() as folder:
    settings = TrainingArguments(
        folder,
        per_device_train_batch_size=arguments.batch,
        gradient_accumulation_steps=arguments.accumulate,
        max_steps=arguments.steps,
        save_strategy="no",
        report_to=[],
    )
    Trainer(
        AutoModelForCausalLM.from_pretrained(arguments.model),
        settings,
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=data,
    ).train()
