"""The models that export must handle, by name: the examples, the groups of layers, and the networks below."""

import runpy
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

from tests.support.blocks import Fn, classify
from tests.support.layer_groups import LAYERS, layers
from tests.support.models import awkward, frozen_base, mlp
from tests.support.samples import EXAMPLES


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
