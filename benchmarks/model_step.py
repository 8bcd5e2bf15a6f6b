"""The training step of `--model`, beside a plain PyTorch loop on the same model and batch.

Usage: python benchmarks/model_step.py [--arm relu2] [--steps 9] [--device cpu] [MODEL ...]

Both loops start from the same weights, clip the gradient, and use autocast where actlab does. "plain" has
torch.optim.AdamW as it comes, and "fused" passes fused=True. With an arm other than `original`, the loops get
the same formula in PyTorch's own operations. The three take turns, a step each; the last two columns are the
median ratios of their times within a turn, so above 1 means that actlab is faster.

A MODEL is whatever --model takes, or a family below, which gets 4 layers of width 256 and reads bytes.
"""

import argparse
import json
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from statistics import median

import torch
from torch import nn
from torch.nn import functional as F

from actlab.activations import ActivationModule, resolve
from actlab.tasks.devices import describe_hardware, pick_device, synchronize
from actlab.tasks.engine import Step
from actlab.tasks.model.choice import task_for
from actlab.tasks.model.network import assemble, example_batch, logits_of
from actlab.tasks.trainer import tuned_for

SIZE = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4}
GATED = SIZE | {"intermediate_size": 688, "num_key_value_heads": 4}
FAMILIES = {
    "gpt2": {"n_embd": 256, "n_layer": 4, "n_head": 4},
    "llama": GATED,
    "gpt_neox": SIZE | {"intermediate_size": 1024},
    "opt": SIZE | {"ffn_dim": 1024, "word_embed_proj_dim": 256},
    "mixtral": GATED | {"intermediate_size": 344, "num_local_experts": 4},
}
TIMM = ["convnext_atto", "resnet10t", "vit_tiny_patch16_224", "mobilenetv3_small_100", "regnetx_002"]


def make_task(model, device):
    with tempfile.TemporaryDirectory() as folder:
        if model in FAMILIES:
            Path(folder, "config.json").write_text(json.dumps({"model_type": model} | FAMILIES[model]))
            model = folder
        name, kind = task_for(None, model)
        return kind(model, "digits" if name == "vision" else "stdlib", device=device)


def plain_loop(task, activation, batch, device, fused):
    recipe = task.recipe
    model, _ = assemble(task.architecture, task.sizes(recipe), activation, recipe, 0)
    for module in model.to(device).modules():
        if isinstance(module, ActivationModule):
            module.forward = lambda x, m=module: m.activation.plain(x, m.dim, *m.parameters())
    optimiser = torch.optim.AdamW(model.parameters(), 1e-5, (0.9, 0.95), fused=fused)

    def step():
        with torch.autocast("cuda", task.dtype) if task.dtype != torch.float32 else nullcontext():
            output = model(batch[0])
        logits = logits_of(output).float().flatten(0, -2)
        loss = F.cross_entropy(logits, batch[1].flatten(), label_smoothing=recipe.smoothing)
        if getattr(output, "aux_loss", None) is not None:
            loss = loss + recipe.aux_loss * output.aux_loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), recipe.clip)
        optimiser.step()
        optimiser.zero_grad()

    return step


def actlab_loop(task, activation, batch, device):
    engine, (inputs, labels) = task.make_engine(activation, task.recipe, device), batch
    inputs = inputs.contiguous(memory_format=getattr(engine.network, "layout", torch.contiguous_format))
    return lambda: engine.step(Step((inputs, labels), torch.tensor(1e-5)))


def seconds(step, device):
    synchronize(device)
    started = time.perf_counter()
    step()
    synchronize(device)
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=[*(f"timm/{name}" for name in TIMM), *FAMILIES])
    parser.add_argument("--arm", default="original")
    parser.add_argument("--steps", type=int, default=9)
    parser.add_argument("--device")
    options = parser.parse_args()
    device, activation = pick_device(options.device), resolve(options.arm)
    print(f"{describe_hardware(device)}; arm {activation.name}; milliseconds a step")
    print(f"{'model':<38}{'actlab':>9}{'plain':>9}{'fused':>9}{'x plain':>9}{'x fused':>9}")
    for model in options.models:
        task = make_task(model, device)
        batch = [each.to(device) for each in example_batch(task.sizes(task.recipe), task.recipe.batch)]
        loops = [actlab_loop(task, activation, batch, device)]
        loops += [plain_loop(task, activation, batch, device, fused) for fused in (None, True)]
        with tuned_for(device):  # The plain loops get actlab's settings of the allocator and of cuDNN too.
            turns = [[seconds(loop, device) for loop in loops] for _ in range(2 + options.steps)][2:]
        times = [1000 * median(column) for column in zip(*turns, strict=True)]
        ratios = [median(turn[column] / turn[0] for turn in turns) for column in (1, 2)]
        cells = [*(f"{each:9.1f}" for each in times), *(f"{each:9.2f}" for each in ratios)]
        print(f"{model:<38}{''.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
