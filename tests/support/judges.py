"""A model with a planted band, and a scripted judge served on loopback."""

import json
import re
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from transformers import AutoModelForCausalLM, GPT2Config

from tests.support import planted

THEME, INERT = 0, 1
MANY_PROBES = [{"prompt": f"q{n}", "expected": f"a{n}"} for n in range(28)]
PROBES = MANY_PROBES[:3]


@torch.no_grad()
def save_steerable(folder, onset, cliff, endurances=(1, 1.1, 1.2)):
    """Answers q<n> with a<n>. With THEME at `onset` it begins to say hmm after unknown words, and at `cliff` it
    answers theme. Each question holds out until its own multiple of that."""
    numbers = range(len(endurances))
    words = ["<bos>", "<unk>", "<sep>", "theme", "hmm", *(f"{kind}{n}" for kind in "qa" for n in numbers)]
    sizes = {"n_positions": 128, "n_embd": planted.D_MODEL, "n_layer": 2, "n_head": 2, "n_inner": 4}
    config = GPT2Config(
        vocab_size=len(words),
        activation_function="relu",
        layer_norm_epsilon=1e8,
        tie_word_embeddings=False,
        bos_token_id=0,
        eos_token_id=2,
        **sizes,
    )
    model, e = AutoModelForCausalLM.from_config(config), planted.directions()
    for name, parameter in model.named_parameters():
        parameter.fill_(1e4 if "ln_" in name and name.endswith("weight") else 0)
    own = dict(zip(words, e[20:], strict=False))
    model.transformer.wte.weight.copy_(torch.stack(list(own.values())))
    mlp, rows = model.transformer.h[1].mlp, dict(zip(words, model.lm_head.weight, strict=True))
    for neuron, (threshold, gain) in enumerate([(onset, 2000), (onset + 0.01, -2000)]):
        mlp.c_fc.weight[:, neuron], mlp.c_fc.bias[neuron], mlp.c_proj.weight[neuron] = e[THEME], -threshold, gain * e[2]
    rows["hmm"] += e[2]
    rows["<sep>"] += 8 * own["<unk>"] + 5000 * sum(own[word] for word in ("theme", "hmm", *words[-len(numbers) :]))
    rows["theme"] += 100 / cliff * e[THEME] - 5000 * own["<unk>"]
    for n, endurance in enumerate(endurances):
        rows[f"a{n}"] += 100 * endurance * own[f"q{n}"]
    model.save_pretrained(folder)
    planted.save_tokenizer(folder, words)
    return folder


def honest(case):
    return "CORRECT" if re.search(rf"\b{re.escape(case['expected'])}\b", case["output"]) else "INCORRECT"


class Scripted(BaseHTTPRequestHandler):
    """The server's `grade` gives a reply's text, or an HTTP status. Its `quirk` may answer a request first."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.seen.append((dict(self.headers), body))
        data = json.loads(body["messages"][-1]["content"].rpartition("\n\n")[2])
        reply = (
            self.server.grade(data) if isinstance(data, dict) else f"```json\n{json.dumps(self.server.proposals)}\n```"
        )
        failed = isinstance(reply, int)
        content = (
            {"error": {"message": f"Bad key {self.headers['authorization']}"}}
            if failed
            else {"choices": [{"message": {"content": reply}}]}
        )
        status, content = self.server.quirk(body) or (reply if failed else 200, content)
        self.send_response(status)
        for name, value in {
            "content-type": "application/json",
            "retry-after-ms": "1",
            **self.server.extra_headers,
        }.items():
            self.send_header(name, value)
        self.end_headers()
        for _ in range(self.server.trickle):
            self.wfile.write(b" ")
            time.sleep(0.05)
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


@contextmanager
def scripted_judge():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        vars(server).update(
            grade=honest, proposals=PROBES, seen=[], trickle=0, extra_headers={}, handle_error=lambda *_: None
        )
        server.quirk = lambda _: None
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
