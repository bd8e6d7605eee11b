"""The torch operators that vision and audio encoders are built from, on a simulated chip."""

from functools import partial

import pytest
import torch
import torch_npu
from torch.nn import functional as F

from vllm_cann.layers.convolution import wrap_convolutions
from vllm_cann.simulator import SimulatorError

SDPA = F.scaled_dot_product_attention


def resized(mode, antialias=False):
    return lambda x: F.interpolate(x, scale_factor=1.5, mode=mode, antialias=antialias)


def rotated(x):
    angles = x.float()[..., :8]
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.polar(torch.ones_like(angles), angles))


# Each takes a tensor [2, 4, 6, 16].
EVERYWHERE = {
    "conv1d": lambda x: F.conv1d(x[0], x[1, :, :, :3].clone(), x[1, :, 0, 0].clone(), 2, 1),
    "conv2d": lambda x: F.conv2d(x, x[:, :, :3, :3].clone(), padding=1) + 1,
    "conv2d, permuted": lambda x: F.conv2d(x, x[:, :, :3, :3].clone()).permute(0, 2, 3, 1) * 2,
    "depthwise": lambda x: F.conv2d(x, x[0, :, None, :3, :3].clone(), groups=4).flatten(2),
    "conv3d": lambda x: F.conv3d(x[None], x[None, :, :2, :2, :2].clone(), stride=2),
    "transposed": lambda x: F.conv_transpose2d(x[:, :2], x[:, :, :2, :2].clone(), stride=2),
    "bilinear": resized("bilinear"),
    "bicubic": resized("bicubic"),
    "nearest": resized("nearest"),
    "nearest-exact": resized("nearest-exact"),
    "area": resized("area"),
    "nearest1d": lambda x: resized("nearest")(x[0]),
    "trilinear": lambda x: resized("trilinear")(x[None]),
    "grid_sample": lambda x: F.grid_sample(x, x[..., :2].tanh(), align_corners=False),
    "avg_pool1d": lambda x: F.avg_pool1d(x[0], 2),
    "avg_pool2d": lambda x: F.avg_pool2d(x, 3, 2),
    "max_pool2d": lambda x: F.max_pool2d(x.float(), 2),
    "batch_norm": lambda x: F.batch_norm(x, x[0, :, 0, 0].clone(), x[1, :, 0, 0].exp()),
    "group_norm": lambda x: F.group_norm(x, 2),
    "rms_norm": lambda x: F.rms_norm(x, (16,)),
    "normalize": F.normalize,
    "reflect": lambda x: F.pad(x, (2, 1, 1, 2), "reflect"),
    "replicate": lambda x: F.pad(x[0], (2, 1), "replicate"),
    "pixel_unshuffle": lambda x: F.pixel_unshuffle(x, 2),
    "roll": lambda x: x.roll((1, 3), (2, 3)).flip(1),
    "baddbmm": lambda x: torch.baddbmm(x[0, :, :, :6], x[0], x[1].mT),
    "einsum": lambda x: torch.einsum("bhwc,hkc->bhwk", x, x[0]),
    "masked_scatter": lambda x: x.masked_scatter(x > 0, -x),
    "one_hot": lambda x: F.one_hot(x.argmax(-1), 16),
    "std": lambda x: x.std(-1) + x.var(-1),
    "complex rope": rotated,
    "attention": lambda x: SDPA(x, x.neg(), x.cos()),
    "causal attention": lambda x: SDPA(x, x.neg(), x.cos(), is_causal=True),
    "grouped attention": lambda x: SDPA(x, x[:, :2], x[:, 2:], enable_gqa=True),
    "masked attention": lambda x: SDPA(x, x.neg(), x.cos(), x[:, :1, :1, :6] > -1),
    "attention with a bias": lambda x: SDPA(x, x.neg(), x.cos(), x[..., :6]),
    **{f.__name__: f for f in (F.glu, F.elu, F.leaky_relu, F.relu6, F.hardswish, F.mish)},
    **{f.__name__: f for f in (F.logsigmoid, torch.floor, torch.ceil, torch.expm1, torch.atan)},
}
NOT_ON_310P = {
    "antialiased bicubic": resized("bicubic", antialias=True),
    "antialiased bilinear": resized("bilinear", antialias=True),
    "linear": lambda x: resized("linear")(x[0]),
    "unfold": partial(F.unfold, kernel_size=2),
    "float16 max_pool2d": partial(F.max_pool2d, kernel_size=2),
    "nan_to_num": torch.nan_to_num,
}


@pytest.mark.parametrize("name", EVERYWHERE | NOT_ON_310P)
@torch.inference_mode()
def test_an_operator_gives_torchs_result_or_is_refused(chip, name):
    function = (EVERYWHERE | NOT_ON_310P)[name]
    x = torch.randn(2, 4, 6, 16, generator=torch.Generator().manual_seed(0)).half()
    if chip.name == "310p" and name in NOT_ON_310P:
        with pytest.raises(SimulatorError, match="this chip has no"):
            function(x.npu())
        return
    found = function(x.npu()).cpu().float()
    torch.testing.assert_close(found, function(x.float()).float(), atol=0.01, rtol=0.01)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: F.conv2d(x, x[:, :, :1, :1].clone(), padding=256), "padding may be at most 255"),
        (lambda x: F.conv3d(x[None], x[None].clone(), stride=64), "stride may be at most 63"),
        (lambda x: F.conv2d(x, x.float()), "must have one type"),
    ],
)
def test_a_convolution_past_canns_limits_is_refused(chip, call, words):
    with pytest.raises(SimulatorError, match=words):
        call(torch.ones(2, 4, 6, 16).half().npu())


def test_a_wrapped_convolution_uses_no_private_format(chip):
    layer = torch.nn.Conv2d(4, 4, 3).half().npu().requires_grad_(False)
    x = torch.ones(2, 4, 6, 16).half().npu()
    assert torch_npu.get_npu_format(layer(x)) == torch_npu.Format.NC1HWC0
    wrap_convolutions(layer)
    assert torch_npu.get_npu_format(layer(x)) == torch_npu.Format.NCHW
    assert torch_npu.get_npu_format(F.conv2d(x, layer.weight)) == torch_npu.Format.NC1HWC0
