"""A tiny Transformers trainer. As a script: ``FOLDER finish`` or ``FOLDER fail``."""

import atexit
import os
import sys
from contextlib import suppress
from pathlib import Path

import torch
import transformers

from tracker_integrations.transformers import TrackerCallback

DATA = [{"input_ids": row, "labels": row} for row in torch.arange(32).reshape(8, 4) % 16]


class Hook(transformers.TrainerCallback):
    def __init__(self, function):
        self.function = function

    def on_step_end(self, args, state, control, **kwargs):
        self.function(state.global_step)


def crash_at(last):
    def crash(step):
        if step == last:
            raise RuntimeError("out of memory")

    return Hook(crash)


def trainer(output_dir, *callbacks, scores=None, **arguments):
    """Twelve steps, with an evaluation and a checkpoint after every fourth."""
    transformers.set_seed(0)
    sizes = {"vocab_size": 16, "n_positions": 4, "n_embd": 8, "n_layer": 1, "n_head": 1}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    usual = {
        "max_steps": 12,
        "per_device_train_batch_size": 2,
        "learning_rate": 0.01,
        "logging_steps": 1,
        "eval_strategy": "steps",
        "eval_steps": 4,
        "save_steps": 4,
        "use_cpu": True,
        "report_to": "none",
        "disable_tqdm": True,
    }
    return transformers.Trainer(
        transformers.GPT2LMHeadModel(config),
        transformers.TrainingArguments(str(output_dir), **(usual | arguments)),
        train_dataset=DATA,
        eval_dataset=DATA,
        compute_metrics=scores,
        callbacks=list(callbacks),
    )


def fail(run_dir):
    trainer(run_dir.parent / "out", TrackerCallback(run_dir, plugins=[]), crash_at(2)).train()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    if sys.argv[2] == "finish":
        job = trainer(folder / "out", TrackerCallback(folder / "run"), max_steps=4)
        job.train()
        job.predict(DATA)
        torch.distributed.barrier()
        # A rank that shuts Python down just after a collective can abort in gloo's thread.
        atexit._run_exitfuncs()
        os._exit(0)
    elif os.fork() == 0:  # two ways to exit, for the price of one import
        fail(folder / "uncaught")
    else:
        os.wait()
        for name in ("caught", "caught too"):
            with suppress(RuntimeError):
                fail(folder / name)
