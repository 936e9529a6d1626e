"""Serve distilgpt2 with its layers split over the nodes of a replica.

    pip install torch transformers
    trio-replica run --local --nnodes 3 --serve --max-restarts 3 \\
        --probe http://127.0.0.1:8000/health sharded_gpt2.py
    curl -d 'Once upon a time, three' http://127.0.0.1:8000/generate

Now `kill -9` one of the pids in the log. Every shard is stopped, the replica re-forms, and the
same request gives the same text, which is also what one process gives:

    python sharded_gpt2.py --whole 'Once upon a time, three'

This is a plain torch.distributed program. It knows nothing of the launcher, and handles no faults.
"""

import argparse
import os
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
NEW_TOKENS = 20
MAX_PROMPT_BYTES = 900  # A token is at least a byte, and the model has 1024 positions.


class Shard:
    """Consecutive layers. Hidden states go round a ring, from rank 0 and back to it."""

    def __init__(self):
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        model = AutoModelForCausalLM.from_pretrained(MODEL).eval()
        self.body, self.width = model.transformer, model.config.n_embd
        first, end = (model.config.n_layer * r // self.size for r in (self.rank, self.rank + 1))
        self.body.h = self.body.h[first:end]
        if self.rank == 0:
            self.head = model.lm_head
        else:
            self.body.wte = None
            self.body.wpe.weight.zero_()  # Rank 0 has already added the positions.
        if self.rank != self.size - 1:
            self.body.ln_f = torch.nn.Identity()
        print(f"pid {os.getpid()} holds layers {first} to {end - 1}")

    def send(self, hidden):
        following = (self.rank + 1) % self.size
        dist.send(torch.tensor(hidden.shape[1]), following)
        dist.send(hidden.contiguous(), following)

    def receive(self):
        previous, length = (self.rank - 1) % self.size, torch.tensor(0)
        dist.recv(length, previous)
        hidden = torch.empty(1, int(length), self.width)
        dist.recv(hidden, previous)
        return hidden

    def work(self):
        while True:
            self.send(self.body(inputs_embeds=self.receive(), use_cache=False).last_hidden_state)

    def generate(self, tokenizer, prompt):
        tokens = tokenizer.encode(prompt)
        for _ in range(NEW_TOKENS):
            self.send(self.body(torch.tensor([tokens]), use_cache=False).last_hidden_state)
            tokens.append(int(self.head(self.receive()[0, -1]).argmax()))
            if tokens[-1] == tokenizer.eos_token_id:
                break
        return tokenizer.decode(tokens)


def serve(shard, port):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(200, "ok")

        def do_POST(self):
            size = int(self.headers.get("Content-Length", 0))
            if not 0 < size <= MAX_PROMPT_BYTES:
                return self.answer(400, f"send a prompt of 1 to {MAX_PROMPT_BYTES} bytes")
            prompt = self.rfile.read(size).decode(errors="ignore")
            self.answer(200, shard.generate(tokenizer, prompt))

        def answer(self, status, text):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(f"{text}\n".encode())

        def log_message(self, *args):
            pass

    HTTPServer(("127.0.0.1", port), Handler).serve_forever()


def generate_whole(prompt):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    inputs = tokenizer(prompt, return_tensors="pt")
    return tokenizer.decode(model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)[0])


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--whole", metavar="PROMPT", help="generate in this process alone")
    args = parser.parse_args()
    if args.whole:
        return print(generate_whole(args.whole))
    if not 2 <= int(os.environ.get("WORLD_SIZE", 1)) <= 6:
        parser.error("start 2 to 6 shards with `trio-replica run`, or pass --whole PROMPT")

    torch.set_num_threads(1)
    # Workers wait in recv() for as long as no request comes. Noticing faults is the launcher's job.
    dist.init_process_group("gloo", timeout=timedelta(days=365))
    shard = Shard()
    dist.barrier()
    if shard.rank == 0:
        serve(shard, args.port)
    else:
        shard.work()


if __name__ == "__main__":
    main()
