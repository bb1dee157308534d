"""A tiny GPT-2 learns to count. Stop it and run it again, and it goes on from its last checkpoint."""

from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

from tracker_integrations.transformers import TrackerCallback

if __name__ == "__main__":
    set_seed(0)
    rows = [(torch.arange(16) + first) % 32 for first in range(32)]
    data = [{"input_ids": row, "labels": row} for row in rows]
    sizes = {"vocab_size": 32, "n_positions": 16, "n_embd": 32, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))

    arguments = TrainingArguments(
        "runs/counting/transformers",
        num_train_epochs=10,
        learning_rate=1e-2,
        logging_steps=2,
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=1,
        report_to="none",
    )
    trainer = Trainer(
        model,
        arguments,
        train_dataset=data[:24],
        eval_dataset=data[24:],
        callbacks=[TrackerCallback("runs/counting")],
    )
    trainer.train(resume_from_checkpoint=any(Path(arguments.output_dir).glob("checkpoint-*")))
