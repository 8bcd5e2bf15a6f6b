from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from actlab.activations import ActivationModule, names, resolve
from actlab.tasks.vision.engine import Stage, VisionEngine
from actlab.tasks.vision.network import Conv, Head, Network, Norm, convolve
from actlab.tasks.vision.recipe import PRESETS


def reference(name, **options):
    return Network(resolve(name), replace(PRESETS["reference"], **options), 10)


def test_the_reference_network_has_the_published_size():
    network = reference("gelu").eval()
    with FlopCounterMode(display=False) as counter:
        network(torch.zeros(1, 3, 32, 32))
    assert round(counter.get_total_flops() / 1e6) == 236


def test_alternate_and_sites_say_where_the_activation_goes():
    def sites(network):
        return [
            module.activation.name for module in network.modules() if isinstance(module, ActivationModule)
        ]

    assert sites(reference("relu2")) == ["relu2"] * 7
    assert sites(reference("relu2", alternate=True)) == ["gelu"] + ["relu2", "gelu"] * 3
    assert sites(reference("relu2", sites=731)) == ["relu2", "gelu", "relu2", "gelu", "gelu", "gelu", "relu2"]


def test_a_concat_activation_halves_whatever_feeds_it():
    def outputs(network):
        group = network.group2
        return [len(layer.weight) for layer in (network.whiten, group.conv1, group.conv2, group.shortcut[0])]

    assert outputs(reference("relu2", skip=True)) == [24, 256, 256, 256]
    assert outputs(reference("concat_relu2", skip=True)) == [12, 128, 128, 128]
    assert outputs(reference("concat_relu2", skip=True, alternate=True)) == [24, 128, 256, 256]


def test_a_reset_whitens_patches_and_starts_convolutions_as_the_identity(recipe):
    generator = torch.Generator().manual_seed(0)
    pixels = torch.randint(128, (64, 32, 32, 3), generator=generator, dtype=torch.uint8)
    pixels += pixels.roll(1, dims=2)
    network = Network(resolve("gelu"), recipe, 10)
    network.reset(0, pixels, torch.tensor(0.5), torch.tensor(0.25))
    white = (
        (network.whiten(network.normalise(pixels)) - network.whiten.bias[:, None, None])
        .transpose(0, 1)
        .flatten(1)
    )
    torch.testing.assert_close(white[:12] @ white[:12].T / white.shape[1], torch.eye(12), atol=0.01, rtol=0)
    torch.testing.assert_close(white[12:], -white[:12])
    x = torch.randn(2, 16, 6, 6, generator=generator)
    torch.testing.assert_close(network.group2.conv1(x)[:, :16], torch.max_pool2d(x, 2))
    assert network.head.weight.std().item() == pytest.approx(1)


@pytest.mark.parametrize("name", names())
def test_a_step_reaches_every_parameter_and_a_reset_undoes_it(name, recipe, start):
    engine = VisionEngine(resolve(name), replace(recipe, skip=True, alternate=True), 10, "cpu", torch.float32)
    batch = start(engine)
    before = {key: value.clone() for key, value in engine.network.state_dict().items()}
    engine.step(batch)
    trained = [parameter for parameter in engine.network.parameters() if parameter.requires_grad]
    assert sum(bool(velocity.any()) for velocity in engine.optimiser.velocities) == len(trained)
    assert not torch.equal(engine.network.head.weight, before["head.weight"])
    start(engine)
    torch.testing.assert_close(engine.network.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("steps", [1, 3, 200])
def test_a_norm_ends_with_its_batches_statistics_however_short_the_run(steps, recipe):
    norm = Norm(2, replace(recipe, norm_momentum=0.1))
    x = 5 + 3 * torch.randn(16, 2, 4, 4, generator=torch.Generator().manual_seed(0))
    for _ in range(steps):
        norm(x)
    norm.forget_start(steps)
    torch.testing.assert_close((norm.running_var, norm.running_mean), torch.var_mean(x, (0, 2, 3)))


@pytest.mark.parametrize(("alternate", "second"), [(True, 0), (False, 3)])
def test_bias_start_reaches_only_the_arms_own_sites(alternate, second, recipe, start):
    recipe = replace(recipe, alternate=alternate, bias_start=3.0)
    engine = VisionEngine(resolve("relu2"), recipe, 10, "cpu", torch.float32)
    for _ in range(2):  # a second seed starts as the first did
        start(engine)
        network = engine.network
        assert network.group2.norm1.bias.eq(3).all()
        assert network.group2.norm2.bias.eq(second).all()
        assert (network.whiten.bias - second).abs().max() < 0.3


def test_the_head_gives_small_logits_where_an_fp16_product_would_overflow():
    head = Head(256, 2, scale=0.02)
    head.weight.data.fill_(1)
    assert head(torch.full((1, 256, 3, 3), 300.0, dtype=torch.float16)).tolist() == [[6.0, 6.0]]


@pytest.mark.parametrize("side", [6, 7])
def test_a_2x2_kernel_starts_as_the_identity_and_pools_to_the_usual_size(side):
    conv, x = Conv(4, 4, 2, True, convolve), torch.randn(2, 4, side, side)
    with torch.no_grad():
        conv.reset(torch.Generator())
    torch.testing.assert_close(conv(x), torch.nn.functional.max_pool2d(x, 2))


@pytest.mark.parametrize("frozen", [1, 2])
def test_a_frozen_part_stays_as_it_is_while_the_rest_trains(frozen, recipe, start):
    engine = VisionEngine(
        resolve("star_relu"), replace(recipe, sites=18, deep=True), 10, "cpu", torch.float32
    )
    step = start(engine)
    parts = [torch.nn.ModuleList(part) for part in engine.network.parts]
    before = [{name: value.clone() for name, value in part.state_dict().items()} for part in parts]
    engine.step(step._replace(stage=Stage(32, frozen=frozen)))
    same = [
        all(map(torch.equal, p.state_dict().values(), old.values()))
        for p, old in zip(parts, before, strict=True)
    ]
    assert same == [index < frozen for index in range(3)]
