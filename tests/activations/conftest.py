import os
from dataclasses import dataclass, field

import pytest
import torch

from actlab.activations import Activation, dispatch, fused, names, resolve, user, wait_for_kernels
from actlab.kernels import cache, cpu, gpu, launch

# Triton reads this when it is first imported.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path_factory):
    """Kernels go to a cache of the test run's own, and no test leaves a name or a warning behind."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base  # Parallel workers share kernels.
    monkeypatch.setattr(cache, "folder", lambda: base / "kernels")
    monkeypatch.setattr(launch, "_warned", set())
    monkeypatch.setattr(user, "REGISTERED", {})
    torch.manual_seed(0)


def has_kernel(name):
    return fused.graph_of(resolve(name)) is not None


def one_of_each_kind():
    kinds = {}
    for each in map(resolve, names()):
        kinds.setdefault((each.expansion, bool(each.learn), each.per_channel, has_kernel(each)), each.name)
    return list(kinds.values())


@pytest.fixture(params=names())
def name(request):
    return request.param


@pytest.fixture(params=one_of_each_kind())
def kind(request):
    """In place of `name`, to test what does not depend on the formula. Each kernel costs a compile."""
    return request.param


@pytest.fixture
def fuses(name):
    return has_kernel(name)


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=["fp32", "bf16", "fp16"])
def dtype(request):
    return request.param


@dataclass
class Path:
    name: str
    device: str
    launches: list = field(default_factory=list)

    @property
    def has_kernel(self):
        return self.name not in ("plain", "compiling")


PATHS = ["plain", "compiling", "cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(params=PATHS)
def path(request, monkeypatch):
    """Send tensors of any size down one path. A kernel that falls back fails the test."""
    path = Path(request.param, "cuda" if request.param == "cuda" else "cpu")
    # A property on the class outranks each activation's own value, also for those that a test defines.
    monkeypatch.setattr(Activation, "fuse_from", property(lambda _: 1, lambda *_: None))
    monkeypatch.setattr(dispatch, "worth_fusing", lambda *_: path.name != "plain")
    if path.name == "cpu" and cpu.missing():
        pytest.skip("needs a C++ compiler")
    if path.name == "interpreter":
        if gpu.missing() or os.environ.get("TRITON_INTERPRET") != "1":
            pytest.skip("needs Triton's interpreter, which runs where there is no GPU")
        monkeypatch.setattr(launch, "backend", lambda x: gpu)
    real = launch.launch

    def recorded(spec, *args):
        if not path.has_kernel:
            return None
        results = real(spec, *args)
        assert results is not None, f"the kernel fell back: {launch._warned}"
        path.launches.append(spec)
        return results

    monkeypatch.setattr(launch, "launch", recorded)
    with wait_for_kernels():
        yield path
