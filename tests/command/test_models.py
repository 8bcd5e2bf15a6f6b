"""Scripts that train: a swapped arm must equal the script edited by hand."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import actlab

PLAIN = """
    import copy, torch
    import torch.nn.functional as F
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset, random_split

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(4, 16), nn.Linear(16, 1)
            pass

        def forward(self, x):
            return self.b(F.relu(self.a(x)))

    torch.manual_seed(1337)
    teacher, model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1)), Net()
    for p in teacher.parameters():
        p.requires_grad = False
    ema, x = copy.deepcopy(model), torch.randn(64, 4)
    with torch.no_grad():
        model(x)
    data, test = random_split(TensorDataset(x, teacher(x)), [48, 16], torch.Generator().manual_seed(42))
    parameters = list(model.parameters())
    optimisers = [torch.optim.SGD([p for p in parameters if p.dim() == n], lr=0.1 / n) for n in (2, 1)]
    step = torch.compile(model, backend="eager")
    for a, b in DataLoader(data, 8, shuffle=True, generator=torch.Generator().manual_seed(1337)):
        model.zero_grad()
        (F.mse_loss(step(a), b) + F.mse_loss(step(a), teacher(a))).backward()
        for optimiser in optimisers:
            optimiser.step()
        for old, new in zip(ema.parameters(), model.parameters(), strict=True):
            old.data.lerp_(new.data, 0.5)
    torch.save(model.state_dict(), "best.pt")
    best = Net()
    best.load_state_dict(torch.load("best.pt"))
    with torch.no_grad():
        a, b = test[:]
        print("loss", (F.mse_loss(best(a), b) + F.mse_loss(ema(a), b)).item())
"""
NO_OPTIMISER = """
    import torch
    import torch.nn.functional as F
    from torch import nn

    class Net(nn.Sequential):
        def forward(self, x):
            return self[1](F.relu(self[0](x)))

    torch.manual_seed(1337)
    model, x = Net(nn.Linear(4, 16), nn.Linear(16, 4)), torch.randn(64, 4)
    for _ in range(5):
        loss = F.mse_loss(model(x), x)
        for p, gradient in zip(model.parameters(), torch.autograd.grad(loss, [*model.parameters()])):
            p.data -= 0.1 * gradient
    print(f"loss {loss.item()}")
"""
TRAINER = """
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

    set_seed(1337)
    config = GPT2Config(vocab_size=16, n_embd=16, n_layer=1, n_head=2, activation_function="gelu_new")
    rows = [{"input_ids": row, "labels": row} for row in (torch.arange(8) + torch.randint(8, (48, 1)))]
    arguments = TrainingArguments("model", max_steps=8, learning_rate=0.01, seed=1337, use_cpu=True)
    trainer = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=rows[:32], eval_dataset=rows[32:])
    trainer.train()
    trainer.save_model()
    trainer.model = GPT2LMHeadModel.from_pretrained("model")
    print(trainer.evaluate())
"""
LIGHTNING = """
    import lightning, torch
    from torch import nn
    from torch.utils.data import DataLoader

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 4))

        def training_step(self, x):
            return nn.functional.mse_loss(self.net(x), x)

        def test_step(self, x):
            self.log("test_loss", self.training_step(x))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    lightning.seed_everything(1337)
    x, trainer = torch.randn(64, 4), lightning.Trainer(max_epochs=2, accelerator="cpu")
    trainer.fit(Model(), DataLoader(x[:48], 8, shuffle=True))
    best = Model.load_from_checkpoint(trainer.checkpoint_callback.best_model_path)
    trainer.test(best, DataLoader(x[48:], 16))
"""


@pytest.mark.parametrize(
    ("script", "arm", "edits"),
    [
        pytest.param(PLAIN, "original", {}, id="original"),
        pytest.param(PLAIN, "relu2", {"F.relu(self.a(x))": "F.relu(self.a(x)) ** 2"}, id="calls"),
        pytest.param(PLAIN, "prelu", {"pass": "self.f = nn.PReLU(16)", "F.relu": "self.f"}, id="learnable"),
        pytest.param(NO_OPTIMISER, "silu", {"F.relu": "F.silu"}, id="no optimiser"),
        pytest.param(TRAINER, "relu2", {"gelu_new": "relu2"}, id="Trainer"),
        pytest.param(LIGHTNING, "mish", {"nn.ReLU": "nn.Mish"}, id="Lightning"),
    ],
)
def test_an_arm_scores_as_the_script_edited_by_hand(compare, script, arm, edits, tmp_path, capfd):
    edited = textwrap.dedent(script).replace("1337", "3")
    for old, new in edits.items():
        edited = edited.replace(old, new)
    alone = subprocess.run(
        [sys.executable, "-c", edited], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    metric, expected = re.findall(r"(\w*loss)\W+([\d.]+)", alone.stdout)[-1]
    Path("best.pt").write_bytes(mine := b"mine" * 2**19)

    [[score]] = compare([arm], script, metric=metric, seeds=[3])

    assert score == pytest.approx(float(expected), rel=1e-6 if edits else 0, abs=0)
    assert (f"changed to {arm}:\n  " in capfd.readouterr().err) == bool(edits)
    assert Path("best.pt").read_bytes() == mine


RESUMING = """
    import torch
    from torch import nn

    model = nn.Sequential(nn.Linear(1, 1), nn.ReLU(), nn.Linear(1, 1))
    optimiser = torch.optim.Adam(model.parameters())
    state = {"step": 5, "exp_avg": torch.ones(1, 1), "exp_avg_sq": torch.ones(1, 1)}
    optimiser.load_state_dict(optimiser.state_dict() | {"state": {0: state}})
    print("loss 1")
"""
IDLE_SITE = NO_OPTIMISER.replace("F.relu(self[0](x))", "self[0](x).sin()").replace("4))", "4), nn.ReLU())")
IDLE_BRANCH = IDLE_SITE.replace("self[0](x).sin()", "self[2](self[0](x)) if x.isnan().any() else self[0](x)")


@pytest.mark.parametrize(
    ("script", "arm", "message"),
    [
        pytest.param(RESUMING, "relu2", "resumes an earlier training", id="resumed"),
        pytest.param(RESUMING, "original", "trained for no step", id="finished"),
        pytest.param(IDLE_SITE, "relu2", "A swap would have no effect", id="idle site"),
        pytest.param(IDLE_BRANCH, "relu2", "calls none of the sites", id="idle branch"),
    ],
)
def test_a_script_that_does_not_train_the_arm_from_the_start_is_refused(compare, script, arm, message):
    with pytest.raises(actlab.UsageError, match=message):
        compare([arm], script)
