import json
import textwrap

import pytest

SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 1000}
GATED = SMALL | {"intermediate_size": 64, "num_key_value_heads": 2}
CONFIGS = {
    "gpt2": {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 48},
    "llama": GATED | {"torch_dtype": "bfloat16"},
    "gpt_neox": SMALL | {"intermediate_size": 64},
    "opt": SMALL | {"ffn_dim": 64, "word_embed_proj_dim": 32},
    "mixtral": GATED | {"num_local_experts": 4, "router_aux_loss_coef": 0.02},
    "bert": SMALL | {"intermediate_size": 64},
}

OWN = """
    import torch
    from torch import nn
    from torch.nn import functional as F

    class Net(nn.Module):
        def __init__(self, num_classes):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8)
            self.drop, self.head = nn.Dropout(0.2), nn.LazyLinear(num_classes)

        def forward(self, x):
            x = F.relu(self.norm(self.conv(x)))
            return self.head(self.drop(x.view(len(x), -1)))

    def bigram(vocab_size):
        layers = nn.Linear(16, 32), nn.GELU(), nn.Linear(32, vocab_size)
        return nn.Sequential(nn.Embedding(vocab_size, 16), *layers)
"""


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(textwrap.dedent(OWN))
    lines = (f"{n} times {n % 7} is {n * (n % 7)}, naïve 日本" for n in range(2500))
    (tmp_path / "sums.txt").write_text("\n".join(lines), encoding="utf-8")


@pytest.fixture
def folder(tmp_path):
    """Writes a tiny config of a family, and gives its folder's name."""
    pytest.importorskip("transformers")

    def folder(family, **changes):
        (tmp_path / family).mkdir(exist_ok=True)
        config = {"model_type": family} | CONFIGS.get(family, {}) | changes
        (tmp_path / family / "config.json").write_text(json.dumps(config))
        return family

    return folder
