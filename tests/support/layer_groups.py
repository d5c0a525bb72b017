"""Groups of related layers that export must handle. Each group makes one model."""

import math

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

from tests.support.blocks import Branches, Fn, classify


def assigned(x):
    y = x.clone()
    y[:, 1] = 2 * x[:, 0]
    y[:, 2:5] += x[:, :3].tanh()
    y[..., ::3] = 0
    y[y > 1] = 1
    y[:, [0, 3]] = x[:, [5, 2]]
    return y


def flat(recurrent):
    def run(x, layer):
        output, state = layer(x)
        states = state if isinstance(state, tuple) else (state,)
        return torch.cat([output.flatten(1), *(part.transpose(0, 1).flatten(1) for part in states)], 1)

    return Fn(run, recurrent)


def stepwise(x, lstm, gru):
    state = hidden = None
    for step in x.unbind(1):
        state = lstm(step, state)
        hidden = gru(state[0], hidden)
    return hidden


def attend(x, attention):
    return attention(x, x[:, :4], x[:, :4], key_padding_mask=(x[:, :4, 0] > 1) & (torch.arange(4) > 0))[0]


def causal(x, encoder):
    return encoder(x, mask=nn.Transformer.generate_square_subsequent_mask(x.size(1)))


ACTIVATIONS = """CELU ELU GELU GLU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid Mish PReLU ReLU6 RReLU
SELU SiLU Sigmoid Softplus Softshrink Softsign Tanh Tanhshrink"""
LAYERS = {
    "conv2d": lambda: (
        (6, 9, 10),
        [
            nn.Conv2d(6, 4, 3),
            nn.Conv2d(6, 8, (3, 2), (2, 1), (2, 0), bias=False),
            nn.Conv2d(6, 4, 1, 2, 1),
            nn.Conv2d(6, 4, 3, dilation=(2, 3), padding=2),
            nn.Conv2d(6, 4, 3, 2, groups=2),
            nn.Conv2d(6, 12, 3, padding=1, groups=6),
            nn.Conv2d(6, 6, 5, 2, 2, groups=6),
            nn.Conv2d(6, 2, 4, padding="same"),
            nn.Conv2d(6, 2, 7, 3, 5),
            nn.Sequential(nn.Upsample(36), nn.Conv2d(6, 2, 5, 1, 2, bias=False)),  # too large to unfold
            nn.Conv2d(6, 8, (9, 10)),
            *(nn.Conv2d(6, 6, 3, padding=(1, 2), padding_mode=mode) for mode in ("reflect", "replicate", "circular")),
            nn.ConvTranspose2d(6, 3, 3),
            nn.ConvTranspose2d(6, 4, 3, 2, 1, 1, groups=2),
            nn.ConvTranspose2d(6, 2, (2, 4), (3, 1), (0, 2), (2, 0), dilation=2),
            nn.ConvTranspose2d(6, 2, 3, 1, 1, 1, dilation=2),
        ],
    ),
    "winograd": lambda: (
        (16, 7, 10),
        [
            *(nn.Conv2d(16, 17, kernel, padding=padding) for kernel in (2, 3, 4, 5) for padding in (0, 3)),
            nn.Conv2d(16, 16, (1, 3)),
            nn.Conv2d(16, 16, (5, 1), bias=False),
            nn.Sequential(nn.Flatten(2), nn.Conv1d(16, 16, 4, padding="same")),
        ],
    ),
    "conv1d and 3d": lambda: (
        (4, 24),
        [
            nn.Conv1d(4, 6, 5, 2, 1),
            nn.Conv1d(4, 4, 3, dilation=4, padding=4, groups=4),
            nn.Conv1d(4, 2, 11),
            nn.Conv1d(4, 4, 3, padding=2, padding_mode="circular"),
            nn.ConvTranspose1d(4, 2, 4, 2, 1),
            nn.Sequential(
                nn.Unflatten(2, (2, 3, 4)), nn.Conv3d(4, 8, 2, padding=1), nn.BatchNorm3d(8), nn.MaxPool3d(2)
            ),
            nn.Sequential(nn.Unflatten(2, (2, 3, 4)), nn.Conv3d(4, 4, 2, groups=2), nn.AdaptiveAvgPool3d((1, 2, 2))),
            nn.MaxPool1d(3, 2),
            nn.MaxPool1d(7),
            nn.AvgPool1d(4, 3, 1),
            nn.AdaptiveAvgPool1d(5),
            nn.AdaptiveMaxPool1d(1),
            nn.Sequential(nn.Flatten(), nn.MaxPool1d(2)),
        ],
    ),
    "pools": lambda: (
        (3, 9, 10),
        [
            nn.MaxPool2d(2),
            nn.MaxPool2d(3, 2, 1),
            nn.MaxPool2d((2, 3), 2, ceil_mode=True),
            nn.MaxPool2d(3, 1, 1, 2),
            nn.MaxPool2d(5, 1, 2),
            nn.MaxPool2d(2, 3, 1, ceil_mode=True),
            lambda x: F.max_pool2d(x + (x.round() - x).detach(), 3, 2),  # ties
            nn.Sequential(nn.ReLU(inplace=True), nn.MaxPool2d(2)),
            lambda x: F.max_pool2d(x.relu().add(1).neg_(), 2),
            nn.AvgPool2d(2),
            nn.AvgPool2d(3, 2, 1, ceil_mode=True),
            nn.AvgPool2d(3, 2, 1, count_include_pad=False),
            nn.AvgPool2d(2, divisor_override=3),
            nn.AdaptiveAvgPool2d(1),
            lambda x: F.adaptive_avg_pool1d(x.flatten(2).transpose(1, 2), 1),  # on channels last, as in Swin
            nn.AdaptiveAvgPool2d((4, None)),
            nn.AdaptiveAvgPool2d(12),
            nn.AdaptiveMaxPool2d(1),
            nn.AdaptiveMaxPool2d((4, 3)),
            nn.LPPool2d(2, 2),
        ],
    ),
    "resampling": lambda: (
        (4, 6, 6),
        [
            nn.Upsample(scale_factor=2),
            nn.Upsample((7, 9), mode="bilinear"),
            nn.UpsamplingBilinear2d(scale_factor=1.5),
            nn.Upsample(4, mode="bicubic"),
            nn.PixelShuffle(2),
            nn.PixelUnshuffle(3),
            nn.ChannelShuffle(2),
            nn.ZeroPad2d((1, -1, 0, 2)),
            nn.ConstantPad2d(1, 0.5),
            nn.ReflectionPad2d(2),
            nn.Unfold(3, padding=1),
            nn.Sequential(nn.Flatten(2), nn.Fold(7, 2)),
            nn.Sequential(nn.Flatten(2), nn.Upsample(50, mode="linear")),
        ],
    ),
    "norms": lambda: (
        (6, 4, 5),
        [
            nn.BatchNorm2d(6),
            nn.BatchNorm2d(6, affine=False, momentum=0.3),
            nn.BatchNorm2d(6, track_running_stats=False),
            nn.BatchNorm2d(6).eval(),
            nn.BatchNorm2d(6, momentum=None),
            nn.Sequential(nn.Flatten(2), nn.BatchNorm1d(6)),
            nn.InstanceNorm2d(6),
            nn.InstanceNorm2d(6, affine=True, track_running_stats=True),
            nn.GroupNorm(2, 6),
            nn.GroupNorm(3, 6, affine=False),
            nn.LayerNorm(5),
            nn.LayerNorm((4, 5), bias=False),
            nn.RMSNorm(5),
            nn.LocalResponseNorm(3),
            F.normalize,
            parametrizations.weight_norm(nn.Conv2d(6, 2, 3)),
            parametrizations.spectral_norm(nn.Linear(5, 3)),
        ],
    ),
    "activations": lambda: (
        (4, 6),
        [
            *(getattr(nn, name)() for name in ACTIVATIONS.split()),
            nn.GELU("tanh"),
            nn.PReLU(4),
            nn.Softmax(1),
            nn.LogSoftmax(-1),
            nn.Softmin(1),
            nn.Threshold(0.3, -1),
            *(getattr(nn, name)(inplace=True) for name in ("ELU", "Hardswish", "LeakyReLU", "ReLU6", "SiLU")),
        ],
    ),
    "noise": lambda: (
        (4, 3, 5),
        [
            nn.Dropout(0.3),
            nn.Dropout(0.5, inplace=True),
            nn.Dropout2d(0.25),
            nn.AlphaDropout(0.2),
            nn.Dropout(0),
            nn.Sequential(nn.Flatten(2), nn.Dropout1d()),
            lambda x: F.dropout(x.transpose(1, 3)),
            lambda x: x + torch.randn_like(x) * x.sigmoid(),
            lambda x: x * (torch.rand(len(x), 1, 1, 1) < 0.8),
            lambda x: x * x.new_empty(4, 1, 1).bernoulli_(0.7),
            lambda x: x * torch.empty_like(x).uniform_(0.5, 1.5),
            lambda x: x * (torch.arange(5) >= torch.randint(1, 4, (len(x), 1, 1, 1))) + torch.randint_like(x, 2),
        ],
    ),
    "tensor operations": lambda: (
        (6, 8),
        [
            assigned,
            lambda x: x.view(len(x), -1)[:, 3::2],
            lambda x: x[:, [1, 1, -1], [0, 0, 4]],
            lambda x: x.flip(1).roll(2, 2),
            lambda x: x[torch.arange(x.size(0)), x[:, :, 0].argmax(1)],
            lambda x: x.max(1).values - x.amin(1) + x.std(1) + x.norm(dim=1),
            lambda x: x.cumsum(1).clamp(-1, 1) + x.logsumexp(2, keepdim=True),
            lambda x: x.topk(3).values + x.sort(1).values[..., :3],
            lambda x: torch.einsum("bij,bkj->bik", x, x).tril() / math.sqrt(x.size(-1)),
            lambda x: x.repeat(1, 2, 1).unfold(1, 3, 2),
            lambda x: torch.stack(x.chunk(2, 1), -1).abs().add(1).log().sqrt(),
            lambda x: x.repeat_interleave(2, 1) ** 3,
            lambda x: x.masked_fill(x < -1, 0) * F.one_hot(x.argmin(2), 8),
            lambda x: (x - x.mean(0)) / x.size(0) ** 0.5 + x.max(),
            lambda x: x.sin() + x.erf() + x.abs().log1p() + x % 2,
            lambda x: x[:, :, :6].diagonal(0, 1, 2),
            Fn(lambda x, layer: layer(x, x), nn.Bilinear(8, 8, 3)),
            Fn(lambda x, layer: layer(x, x.tanh()), nn.CosineSimilarity()),
            lambda x: x.double().mean(1).float(),
            lambda x: (x @ x[0, 0]).nan_to_num(),
            lambda x: torch.cdist(x, x[:, :2] + 1),
        ],
    ),
    "recurrent": lambda: (
        (3, 4),
        [
            flat(nn.LSTM(4, 3, 2, batch_first=True, dropout=0.3, bidirectional=True)),
            flat(nn.LSTM(4, 5, batch_first=True, bias=False, proj_size=2)),
            flat(nn.GRU(4, 3, 2, batch_first=True, bidirectional=True)),
            flat(nn.RNN(4, 3, batch_first=True, nonlinearity="relu")),
            Fn(
                lambda x, layer: layer(x.transpose(0, 1), x[None, :, 0, :2].contiguous())[0][-1],
                nn.GRU(4, 2, bias=False),
            ),
            Fn(stepwise, nn.LSTMCell(4, 3), nn.GRUCell(3, 2)),
        ],
    ),
    "attention": lambda: (
        (5, 8),
        [
            Fn(attend, nn.MultiheadAttention(8, 2, dropout=0.2, batch_first=True)),
            lambda x: F.scaled_dot_product_attention(*[x.unflatten(2, (2, 4)).transpose(1, 2)] * 3, is_causal=True),
            Fn(
                causal,
                nn.TransformerEncoder(
                    nn.TransformerEncoderLayer(8, 2, 12, batch_first=True, norm_first=True),
                    1,
                    enable_nested_tensor=False,
                ),
            ),
            Fn(
                lambda x, layer: layer(x.transpose(0, 1), x.transpose(0, 1)[:3]).transpose(0, 1),
                nn.TransformerDecoderLayer(8, 4, 8, 0, "gelu"),
            ),
        ],
    ),
}


def layers(group, only=None):
    shape, members = LAYERS[group]()
    return classify(Branches(shape, members if only is None else [members[only]]), *shape)
