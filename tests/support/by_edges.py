"""GPT-2 written out edge by edge, for one prompt."""

import torch

from tests.support.obvious import PlainModel


class ByEdges:
    def __init__(self, folder):
        self.model = PlainModel(folder).model
        self.base, self.n_heads = self.model.transformer, self.model.config.n_head

    def embed(self, tokens):
        return self.base.wte.weight[tokens] + self.base.wpe.weight[: len(tokens)]

    def run(self, item, embeddings, value_of=lambda edge, own: own, on_neurons=lambda layer, own: own):
        """Gives the logit difference, what each source wrote, and what each reader read."""
        wrote, read, biases = {"embed": embeddings}, {}, 0

        def stream(reader, sources):
            return read.setdefault(reader, biases + sum(value_of((s, *reader), wrote[s]) for s in sources))

        for layer, block in enumerate(self.base.h):
            before, width = list(wrote), embeddings.shape[-1] // self.n_heads
            for head in range(self.n_heads):
                name, own = f"head:{layer}.{head}", slice(head * width, (head + 1) * width)
                q, k, v = (
                    block.attn.c_attn(block.ln_1(stream((name, port), before))).chunk(3, -1)[n][:, own]
                    for n, port in enumerate("qkv")
                )
                scores = (q @ k.T / width**0.5).masked_fill(torch.ones(len(q), len(q)).triu(1) > 0, -torch.inf)
                wrote[name] = scores.softmax(-1) @ v @ block.attn.c_proj.weight[own]
            biases = biases + block.attn.c_proj.bias
            neurons = block.mlp.act(block.mlp.c_fc(block.ln_2(stream((f"mlp:{layer}", None), list(wrote)))))
            wrote[f"mlp:{layer}"] = block.mlp.c_proj(on_neurons(layer, neurons))
        logits = self.model.lm_head(self.base.ln_f(stream(("output", None), list(wrote))))[-1]
        return logits[item.answers[0][0]] - logits[item.distractors[0][0]], wrote, read

    def circuit(self, item, edges):
        other = self.run(item, self.embed(item.counterfactual))[1]
        return float(self.run(item, self.embed(item.prompt), lambda e, own: own if e in edges else other[e[0]])[0])

    def blends(self, item, n):
        own, other = self.embed(item.prompt), self.embed(item.counterfactual)
        return [torch.lerp(other, own, (step + 0.5) / n).requires_grad_() for step in range(n)]

    def estimates(self, item):
        """By (source, reader, port), one for each token."""
        own, other = (self.run(item, self.embed(tokens))[1] for tokens in (item.prompt, item.counterfactual))
        scores = {}
        for embeddings in self.blends(item, 5):
            metric, _, read = self.run(item, embeddings)
            for reader, gradient in zip(read, torch.autograd.grad(metric, list(read.values())), strict=True):
                for source in own:
                    edge = (source, *reader)
                    scores[edge] = scores.get(edge, 0) + ((own[source] - other[source]) * gradient).sum(-1) / 5
        return scores

    def neurons(self, item, embeddings, hold=False):
        """The metric, and each layer's neurons as computed and as passed on."""
        computed, passed = [], []

        def note(_layer, own):
            computed.append(own)
            passed.append(own.detach().requires_grad_() if hold else own)
            return passed[-1]

        return self.run(item, embeddings, on_neurons=note)[0], computed, passed
