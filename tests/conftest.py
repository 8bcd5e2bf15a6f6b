import os
from functools import partial

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_cmdline_main(config):
    """The whole suite runs on up to four cores, one thread each. A selection, or `-n 0`, runs in-process."""
    option = config.option
    whole = config.args_source != config.ArgsSource.ARGS and not (option.keyword or option.markexpr)
    undecided = getattr(option, "numprocesses", 0) is None and not hasattr(config, "workerinput")
    if whole and undecided and not option.usepdb:
        option.numprocesses, option.maxprocesses, option.dist = "logical", 4, "loadfile"
        os.environ["OMP_NUM_THREADS"] = "1"
    return (yield)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def traced_graphs(monkeypatch):
    """Real tracing, without the code generation and the capture. Gives the list of graphs traced."""
    import torch

    from actlab.tasks import graphed

    traced = []

    def backend(graph, _):
        traced.append(graph)
        return graph

    def capture(function, *examples, pool):
        buffers = [example.clone() for example in examples]
        function(*buffers)
        return lambda *values: function(*map(torch.Tensor.copy_, buffers, values))

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    monkeypatch.setattr(graphed, "capture", capture)
    return traced
