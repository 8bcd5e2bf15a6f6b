"""What `actlab.accelerate` gains, beside dense PyTorch and `torch.compile` in the same run.

blocks  A stack of 2,048 x 8,192 ReLU² blocks that does not fit the cache, at each share of zeros and batch.
t5      google-t5/t5-small translates three sentences.
lm      A random ReLU² language model of 1.1 billion parameters, with 90% zeros, generates text.

The variants take turns, and each time is a median. On CUDA, blocks are also timed in a CUDA graph.
Blocks are timed once their layout has settled, and "unsettled" is one call before that.
"""

import argparse
import copy
import statistics
from time import perf_counter

import torch
from torch import nn

import actlab
from actlab.models.accelerate.layer import SWITCH_CALLS

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
WIDTH, HIDDEN = 2048, 8192


def medians(calls, device, repeats):
    """Seconds for each call, by name, after one turn to warm up."""
    times = {name: [] for name in calls}
    for _ in range(repeats + 1):
        for name, call in calls.items():
            start = perf_counter()
            call()
            if device == "cuda":
                torch.cuda.synchronize()
            times[name].append(perf_counter() - start)
    return {name: statistics.median(each[1:]) for name, each in times.items()}


def bias_for(zeros):
    """The bias that leaves this share of standard normal pre-activations below zero."""
    return -statistics.NormalDist().inv_cdf(max(zeros, 1e-9))


class Blocks(nn.ModuleList):
    """Each block gets the same input, so that each has the share of zeros that was asked for."""

    def forward(self, x):
        return [block(x) for block in self]


def make_blocks(count, dtype, device):
    with torch.device(device):
        block = nn.Sequential(nn.Linear(WIDTH, HIDDEN), actlab.ReLU2(), nn.Linear(HIDDEN, WIDTH))
    nn.init.normal_(block[0].weight, std=WIDTH**-0.5)
    block.to(dtype)
    return Blocks(copy.deepcopy(block) for _ in range(count)).eval()


def graphed(model, x):
    model(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        model(x)
    return graph.replay


def settle(model, x):
    """Seconds for a call with the layout for one token. Then blocks are called until theirs suits `x`."""
    if any(block[2]._skipping.plan.usage.is_resting for block in model):
        actlab.accelerate(model)
    seconds = medians({"first": lambda: model(x)}, x.device.type, 1)["first"]
    for block in model:
        hidden = block[:2](x)
        while 0 < block[2]._skipping.plan.usage.dense_lead < SWITCH_CALLS:
            block[2](hidden)
    return seconds


def errors(models, x):
    """The first block's relative error in each model, against fp64."""
    up, _, down = models[0][0]
    hidden = (x.double() @ up.weight.double().T + up.bias).relu().square()
    exact = hidden @ down.weight.double().T + down.bias
    return [((model[0](x) - exact).norm() / exact.norm()).item() for model in models]


def blocks(options, dtype):
    device, count = options.device, 8 // dtype.itemsize * 2
    dense = make_blocks(count, dtype, device)
    fast = copy.deepcopy(dense)
    grown = actlab.accelerate(fast).extra_bytes / sum(p.nbytes for p in dense.parameters())
    compiled = {"compiled": Blocks(torch.compile(b, dynamic=False) for b in dense)} if options.compile else {}
    print(f"{count} blocks, memory +{grown:.1%}. Times are ms a block; errors are against fp64.")
    for tokens in options.tokens:
        x = nn.functional.layer_norm(torch.randn(tokens, WIDTH, device=device), (WIDTH,)).to(dtype)
        for zeros in options.zeros:
            for block in (*dense, *fast):
                block[0].bias.fill_(bias_for(zeros))
            first = settle(fast, x)
            models = {"dense": dense, "accelerated": fast} | compiled
            calls = {name: lambda model=model, x=x: model(x) for name, model in models.items()}
            if device == "cuda":
                calls |= {f"{name} graph": graphed(models[name], x) for name in ("dense", "accelerated")}
            times = medians(calls, device, max(options.repeats // tokens, 5))
            times["unsettled"] = first
            cells = [f"{n} {1e3 * t / count:.3f} ({times['dense'] / t:.2f}x)" for n, t in times.items()]
            seen = (dense[0][0](x) <= 0).float().mean()
            error = "error {:.1e} dense, {:.1e} accelerated".format(*errors([dense, fast], x))
            print(f"{tokens:3} tokens, {seen:6.1%} zeros:", ", ".join(cells), "|", error, flush=True)


def compare_generation(options, dense, inputs, **settings):
    """Tokens a second from end to end, with the prompt's time included."""
    fast = copy.deepcopy(dense)
    result = actlab.accelerate(fast)
    grown = result.extra_bytes / sum(p.nbytes for p in dense.parameters())
    models, outputs = {"dense": dense, "accelerated": fast}, {}
    if options.compile:  # It shares the dense model's weights.
        models["compiled"] = compiled = copy.copy(dense)
        compiled.forward = torch.compile(compiled.forward, dynamic=True)

    def generate(name):
        outputs[name] = [models[name].generate(each, do_sample=False, **settings)[0] for each in inputs]

    times = medians({name: lambda n=name: generate(n) for name in models}, options.device, options.turns)
    prompt = 1 if dense.config.is_encoder_decoder else inputs[0].shape[1]
    print(f"{len(result.blocks)} blocks accelerated, memory +{grown:.1%}")
    for name, seconds in times.items():
        rate = sum(len(each) - prompt for each in outputs[name]) / seconds
        same = "the same" if all(map(torch.equal, outputs[name], outputs["dense"])) else "other"
        print(f"{name}: {rate:.1f} tokens/s ({times['dense'] / seconds:.2f}x), {same} tokens", flush=True)


def t5(options, dtype):
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    model = AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small", dtype=dtype).to(options.device)
    texts = [
        "translate English to German: The house by the river has been empty since the end of last winter.",
        "translate English to French: Most of the units in this network are zero for any one word.",
        "translate English to Romanian: We will meet at the station at nine, if the train is on time.",
    ]
    inputs = [tokenizer(text, return_tensors="pt").input_ids.to(options.device) for text in texts]
    compare_generation(options, model, inputs, max_new_tokens=40)


def lm(options, dtype):
    """Arcee's architecture: Llama's attention, and ReLU² blocks without a gate."""
    from transformers import ArceeConfig, AutoModelForCausalLM

    sizes = {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "num_hidden_layers": 22, "vocab_size": 32000}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 4}
    config = ArceeConfig(**sizes, **heads, mlp_bias=True, tie_word_embeddings=False)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.to_empty(device=options.device).eval()
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(options.device)
    noise = (torch.randn(32001 * WIDTH * 2, device=options.device) * WIDTH**-0.5).to(dtype)
    for name, p in model.named_parameters():  # Windows on one draw, since a billion draws take a while.
        if p.dim() == 2:
            p.copy_(noise[torch.randint(32000 * WIDTH, ()) :][: p.numel()].view_as(p))
        else:
            p.fill_(bias_for(0.9) if "up_proj" in name else float("norm" in name))
    prompt = torch.randint(32000, (1, 8), device=options.device)
    size, zeros = model.num_parameters() / 1e9, actlab.sparsity(model, prompt[:, :2], tokens=1).zeros
    print(f"{size:.2f} billion parameters, {zeros:.1%} zeros, {options.new} tokens after a prompt of 8")
    compare_generation(options, model, [prompt], min_new_tokens=options.new, max_new_tokens=options.new)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", nargs="?", default="blocks", choices=["blocks", "t5", "lm"])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--dtype", nargs="+", choices=DTYPES, help="both, or bf16 on CUDA")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, help="on, but off on CUDA")
    parser.add_argument("--zeros", nargs="+", type=float, default=[0.95, 0.9, 0.75, 0.5, 0.0])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1], help="batch sizes, for blocks")
    parser.add_argument("--repeats", type=int, default=20, help="for blocks")
    parser.add_argument("--turns", type=int, default=3, help="for t5 and lm")
    parser.add_argument("--new", type=int, default=32, help="tokens to generate, for lm")
    options = parser.parse_args()
    on_cpu = options.device == "cpu"
    options.compile = on_cpu if options.compile is None else options.compile
    for name in options.dtype or (DTYPES if on_cpu else ["bf16"]):
        torch.manual_seed(0)
        torch.compiler.reset()
        print(f"{options.part}, {name}, {options.device}")
        with torch.no_grad():
            globals()[options.part](options, DTYPES[name])


if __name__ == "__main__":
    main()
