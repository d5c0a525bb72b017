"""Layers, losses and whole networks that export must handle."""

import math
import runpy
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

from tests.support.models import awkward, frozen_base, mlp
from tests.support.samples import EXAMPLES


class Fn(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.inner = function, nn.ModuleList(modules)

    def forward(self, *inputs, **named):
        return self.function(*inputs, *self.inner, **named)


class Branches(nn.Module):
    """Each layer between two trained ones, so that both its input gradient and its own count."""

    def __init__(self, shape, layers):
        super().__init__()
        self.gains = nn.ParameterList(torch.randn(shape) for _ in layers)
        self.layers = nn.ModuleList(layer if isinstance(layer, nn.Module) else Fn(layer) for layer in layers)
        self.heads = nn.ModuleList(nn.LazyLinear(5) for _ in layers)

    def forward(self, x):
        parts = zip(self.gains, self.layers, self.heads, strict=True)
        return sum(head(layer(x * gain).flatten(1)) for gain, layer, head in parts)


def classify(model, *shape, count=20):
    x = torch.randn(count, *shape)
    with torch.no_grad():
        model(x)
    return model, (x, torch.randint(5, (count,)))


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


def losses():
    """Every usual loss, summed."""
    weights = torch.rand(5)

    def loss(scores, y):
        labels, values = y[:, 0].long(), y[:, 1:]
        bits, some = (values > 0.5).float(), labels.masked_fill(labels == 2, -1)
        terms = [
            F.cross_entropy(scores, labels, weights, label_smoothing=0.1),
            F.cross_entropy(scores, values.softmax(1)),
            F.nll_loss(scores.log_softmax(1), some, ignore_index=-1, reduction="sum") / len(y),
            F.cross_entropy(scores, some, ignore_index=-1, reduction="none").mean(),
            F.mse_loss(scores, values),
            F.l1_loss(scores, values),
            F.smooth_l1_loss(scores, values),
            F.huber_loss(scores, values),
            F.binary_cross_entropy(scores.sigmoid(), bits),
            F.binary_cross_entropy_with_logits(scores, bits, pos_weight=weights),
            F.kl_div(scores.log_softmax(1), values.softmax(1), reduction="batchmean"),
            F.poisson_nll_loss(scores, values),
            F.soft_margin_loss(scores, 2 * bits - 1),
            F.multilabel_soft_margin_loss(scores, bits),
            F.multi_margin_loss(scores, labels),
            F.cosine_embedding_loss(scores, values, 2 * bits[:, 0] - 1),
            F.triplet_margin_loss(scores, values, bits),
            F.margin_ranking_loss(scores, values, 2 * bits - 1),
            F.hinge_embedding_loss(scores, 2 * bits - 1),
        ]
        return sum(terms)

    y = torch.cat([torch.randint(5, (20, 1)), torch.rand(20, 5)], 1)
    return nn.Linear(3, 5), (torch.randn(20, 3), y), loss


def missing_targets():
    def loss(output, y):
        known = ~y.isnan()
        return F.mse_loss(output[known], y[known])

    y = torch.randn(20, 8)
    y[::2, ::3] = torch.nan
    return nn.Linear(3, 8), (torch.randn(20, 3), y), loss


def several_inputs():
    def forward(small, big, bag, head, *, values, shop, items, unused):
        return head(torch.cat([values, small(shop), big(items).mean(1), bag(items)], 1))

    tables = nn.Embedding(7, 3), nn.Embedding(5000, 4, padding_idx=0, sparse=True), nn.EmbeddingBag(5000, 2)
    x = {"values": torch.randn(20, 2), "shop": torch.randint(7, (20,)), "items": torch.randint(30, (20, 6))}
    return Fn(forward, *tables, nn.Linear(11, 5)), (x | {"unused": torch.zeros(20, 1)}, torch.randint(5, (20,)))


class Transformer(nn.Module):
    """An encoder that tags each token, with padding masked and its embedding tied to its output."""

    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(50, 16, padding_idx=0)
        self.register_buffer("positions", torch.arange(8 * 16).view(8, 16).sin())
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 32, batch_first=True), 2)
        self.scores = nn.Linear(16, 50)
        self.scores.weight = self.tokens.weight

    def forward(self, ids):
        return self.scores(self.encoder(self.tokens(ids) + self.positions, src_key_padding_mask=ids == 0))


def transformer():
    ids = torch.randint(1, 50, (20, 8))
    ids[::2, 5:] = 0
    return Transformer(), (ids, ids), lambda scores, y: F.cross_entropy(scores.view(-1, 50), y.view(-1), ignore_index=0)


def conv_norm(before, after, kernel, stride=1, groups=1):
    return nn.Sequential(
        nn.Conv2d(before, after, kernel, stride, kernel // 2, groups=groups, bias=False), nn.BatchNorm2d(after)
    )


def residual(x, body, shortcut):
    y = body(x)
    y += shortcut(x)
    return F.relu(y, inplace=True)


def resnet():
    def block(before, after, stride):
        body = nn.Sequential(conv_norm(before, after, 3, stride), nn.ReLU(True), conv_norm(after, after, 3))
        return Fn(residual, body, nn.Identity() if stride == 1 else conv_norm(before, after, 1, stride))

    stem = conv_norm(3, 16, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 5)
    return classify(nn.Sequential(*stem, block(16, 16, 1), block(16, 32, 2), *head), 3, 32, 32)


def mobilenet():
    def block(before, after, stride):
        wide = 4 * before
        gate = nn.AdaptiveAvgPool2d(1), nn.Conv2d(wide, 8, 1), nn.ReLU(), nn.Conv2d(8, wide, 1), nn.Hardsigmoid()
        body = nn.Sequential(
            *(conv_norm(before, wide, 1), nn.ReLU6(True), conv_norm(wide, wide, 3, stride, wide), nn.Hardswish(True)),
            *(Fn(lambda x, gate: x * gate(x), nn.Sequential(*gate)), conv_norm(wide, after, 1)),
        )
        return Fn(lambda x, body: x + body(x), body) if stride == 1 else body

    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(24, 5)
    return classify(
        nn.Sequential(conv_norm(3, 16, 3, 2), nn.ReLU6(), block(16, 16, 1), block(16, 24, 2), *head), 3, 32, 32
    )


class LogMel(nn.Module):
    """The logarithm of a power spectrogram, summed in triangular bands that widen with the frequency."""

    def __init__(self, n_fft, hop, bands):
        super().__init__()
        self.n_fft, self.hop = n_fft, hop
        mels = torch.log1p(torch.linspace(0, 8000, n_fft // 2 + 1) / 700)
        distances = mels[:, None] / mels[-1] * (bands + 1) - torch.arange(1, bands + 1)
        self.register_buffer("filters", (1 - distances.abs()).clamp(min=0))
        self.register_buffer("window", torch.hann_window(n_fft))

    def forward(self, x):
        power = torch.stft(x, self.n_fft, self.hop, window=self.window, return_complex=True).abs().pow(2)
        return (power.transpose(1, 2) @ self.filters).transpose(1, 2).clamp(min=1e-10).log()


def log_mel():
    layers = LogMel(400, 160, 20), nn.Conv1d(20, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten()
    model, (x, y) = classify(nn.Sequential(*layers, nn.Linear(8, 5)), 4000)
    x = 0.5 * torch.sin(torch.arange(4000) * (0.1 + 0.2 * y[:, None])) + 1e-3 * x  # a tone, 50 dB above the noise
    x[::2, 3000:] = 0
    return model, (x, y)


def denoiser():
    """Masks a spectrum and turns it back into sound. The loss compares magnitudes at two resolutions."""

    def spectrum(x, n_fft):
        return torch.stft(x, n_fft, n_fft // 4, window=torch.hann_window(n_fft), return_complex=True)

    def forward(x, mask):
        noisy = spectrum(x, 128)
        return torch.istft(noisy * mask(noisy.abs()).sigmoid(), 128, window=torch.hann_window(128), length=x.size(1))

    def loss(output, y):
        pairs = [(spectrum(output, n_fft).abs(), spectrum(y, n_fft).abs()) for n_fft in (32, 200)]
        return sum((a - b).norm() / b.norm() + F.l1_loss((a + 1e-3).log(), (b + 1e-3).log()) for a, b in pairs)

    x = torch.randn(20, 600)
    x[::2, 300:] = 0
    return Fn(forward, nn.Conv1d(65, 65, 1)), (x, x.cumsum(1).sin() * x), loss


def spatial_transformer():
    """Warps its input, starting from the identity as is usual, and then pools and unpools it as SegNet does."""

    def forward(x, locate, encode, decode, head):
        theta = locate(x.flatten(1)).view(-1, 2, 3)
        x = F.grid_sample(x, F.affine_grid(theta, x.size(), align_corners=False), align_corners=False)
        pooled, indices = F.max_pool2d(encode(x).relu(), 2, return_indices=True)
        return head(F.max_unpool2d(decode(pooled), indices, 2).flatten(1))

    locate = nn.Linear(2 * 12 * 14, 6)
    nn.init.zeros_(locate.weight)
    locate.bias.data = torch.eye(2, 3).flatten()
    layers = locate, nn.Conv2d(2, 4, 3), nn.Conv2d(4, 4, 1), nn.Linear(4 * 10 * 12, 5)
    return classify(Fn(forward, *layers), 2, 12, 14)


NETWORKS = {
    build.__name__: build
    for build in (mlp, awkward, frozen_base, losses, missing_targets, several_inputs, transformer, resnet, mobilenet)
}
NETWORKS |= {build.__name__: build for build in (log_mel, denoiser, spatial_transformer)}
NAMES = [*EXAMPLES, *LAYERS, *NETWORKS]


def build(name):
    torch.manual_seed(0)
    if name in EXAMPLES:
        return runpy.run_path(str(Path(__file__).parents[2] / "examples" / name / "model.py"))["build"]()
    return layers(name) if name in LAYERS else NETWORKS[name]()
