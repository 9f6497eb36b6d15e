# A pretrained model under Hugging Face's Trainer. It needs `pip install transformers accelerate`,
# and downloads distilbert/distilgpt2 (350 MB) the first time. The samples are counted, not stated.
command: "{python} train.py --padding {padding} --batch {batch}"
settings: {padding: max_length, batch: 2}
warmup_steps: 2
steps: 10
levers:
  - id: pad_to_longest
    settings: {padding: longest}
    helps: [compute]
