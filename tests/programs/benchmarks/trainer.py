"""An ordinary script for Hugging Face's Trainer, which resumes from its last whole checkpoint."""

import os
import time
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

LATEST = Path("latest")


class Report(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        os.write(1, f"stepped {args.process_index} {os.getpid()} {time.monotonic()}\n".encode())
        time.sleep(0.05)  # As while a GPU works.

    def on_save(self, args, state, control, **_):
        # The kill may come in the middle of a save, so name a checkpoint only once it is whole.
        torch.distributed.barrier()
        if args.process_index == 0:
            Path("partial").write_text(f"out/checkpoint-{state.global_step}")
            os.replace("partial", LATEST)


torch.manual_seed(0)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(50, (256, 8))]
model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2))
arguments = TrainingArguments(
    "out", max_steps=10**6, save_steps=10, use_cpu=True, ddp_backend="gloo", disable_tqdm=True
)
trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[Report()])
trainer.train(resume_from_checkpoint=LATEST.read_text() if LATEST.exists() else None)
