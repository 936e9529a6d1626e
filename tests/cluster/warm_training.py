"""Trains with plain DDP or with Hugging Face's Trainer, and resumes from the last checkpoint.

The first attempt waits to be killed three steps after a checkpoint, so those steps are run twice.
"""

import gc
import os
import sys
import time

print("imported already:", sorted({"torch._dynamo", "transformers.trainer"} & sys.modules.keys()))

import torch  # noqa: E402

SAVE_AT, WAIT_AT, STEPS = 10, 13, 15
torch.manual_seed(0)
TOKENS = torch.randint(50, (256, 8))


def after_step(step, model):
    print(f"step {step} gives {sum(p.sum().item() for p in model.parameters())!r}")
    if step == WAIT_AT and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        print("up", os.getpid())
        time.sleep(600)


def with_ddp():
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    done = 0
    if os.path.exists("checkpoint.pt"):
        done, weights, moments = torch.load("checkpoint.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    sampler = torch.utils.data.DistributedSampler(TOKENS)
    batches = torch.utils.data.DataLoader(TOKENS, 4, sampler=sampler, num_workers=1)
    for step, batch in enumerate(batches, 1):
        if done < step <= STEPS:
            optimizer.zero_grad()
            model(batch.float()).square().mean().backward()
            optimizer.step()
            if step == SAVE_AT and torch.distributed.get_rank() == 0:
                torch.save((step, model.state_dict(), optimizer.state_dict()), "checkpoint.pt")
            after_step(step, model)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def with_trainer():
    from transformers import (
        GPT2Config,
        GPT2LMHeadModel,
        Trainer,
        TrainerCallback,
        TrainingArguments,
    )

    class Report(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            after_step(state.global_step, model)

    model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2))
    arguments = TrainingArguments(
        "out",
        max_steps=STEPS,
        save_steps=SAVE_AT,
        per_device_train_batch_size=4,
        dataloader_num_workers=1,
        use_cpu=True,
        ddp_backend="gloo",
        disable_tqdm=True,
    )
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[Report()])
    trainer.train(resume_from_checkpoint=os.path.exists(f"out/checkpoint-{SAVE_AT}"))
    # PyTorch can deadlock if the model outlives the group, warm or cold.
    del trainer, model, arguments
    gc.collect()
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


{"ddp": with_ddp, "trainer": with_trainer}[sys.argv[1]]()
