"""The full networks that phones run, with the layers of their papers, laid out as in torchvision."""

import torch
from torch import nn

# Expansion, channels, repeats and stride of each stage: table 2 of Sandler et al. (2018).
MOBILENET_V2_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)
# Kernel, expanded channels, channels, squeezed channels, activation and stride: table 2 of Howard et al. (2019).
MOBILENET_V3_SMALL_BLOCKS = (
    (3, 16, 16, 8, nn.ReLU, 2),
    (3, 72, 24, 0, nn.ReLU, 2),
    (3, 88, 24, 0, nn.ReLU, 1),
    (5, 96, 40, 24, nn.Hardswish, 2),
    (5, 240, 40, 64, nn.Hardswish, 1),
    (5, 240, 40, 64, nn.Hardswish, 1),
    (5, 120, 48, 32, nn.Hardswish, 1),
    (5, 144, 48, 40, nn.Hardswish, 1),
    (5, 288, 96, 72, nn.Hardswish, 2),
    (5, 576, 96, 144, nn.Hardswish, 1),
    (5, 576, 96, 144, nn.Hardswish, 1),
)
# Expansion, kernel, channels, repeats and stride of each stage: table 1 of Tan and Le (2019).
EFFICIENTNET_B0_STAGES = (
    (1, 3, 16, 1, 1),
    (6, 3, 24, 2, 2),
    (6, 5, 40, 2, 2),
    (6, 3, 80, 3, 2),
    (6, 5, 112, 3, 1),
    (6, 5, 192, 4, 2),
    (6, 3, 320, 1, 1),
)


def conv_norm(before, after, kernel, stride=1, groups=1):
    return [nn.Conv2d(before, after, kernel, stride, kernel // 2, groups=groups, bias=False), nn.BatchNorm2d(after)]


def conv_norm_relu6(*arguments, **options):
    return nn.Sequential(*conv_norm(*arguments, **options), nn.ReLU6(inplace=True))


class InvertedResidual(nn.Module):
    def __init__(self, before, after, stride, expansion):
        super().__init__()
        wide = before * expansion
        expand = [conv_norm_relu6(before, wide, 1)] if expansion > 1 else []
        depthwise = conv_norm_relu6(wide, wide, 3, stride, groups=wide)
        self.conv = nn.Sequential(*expand, depthwise, *conv_norm(wide, after, 1))
        self.has_shortcut = stride == 1 and before == after

    def forward(self, x):
        return x + self.conv(x) if self.has_shortcut else self.conv(x)


class MobileNetV2(nn.Module):
    """With 1,000 classes it has the stock model's 3,504,872 parameters."""

    def __init__(self, classes):
        super().__init__()
        layers, before = [conv_norm_relu6(3, 32, 3, 2)], 32
        for expansion, after, repeats, stride in MOBILENET_V2_STAGES:
            for repeat in range(repeats):
                layers.append(InvertedResidual(before, after, stride if repeat == 0 else 1, expansion))
                before = after
        self.features = nn.Sequential(*layers, conv_norm_relu6(before, 1280, 1))
        self.classifier = nn.Sequential(nn.Dropout(0.2), nn.Linear(1280, classes))
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out")
        nn.init.normal_(self.classifier[1].weight, std=0.01)
        nn.init.zeros_(self.classifier[1].bias)

    def forward(self, x):
        pooled = nn.functional.adaptive_avg_pool2d(self.features(x), 1)
        return self.classifier(torch.flatten(pooled, 1))


class SqueezeExcitation(nn.Module):
    def __init__(self, channels, squeezed, activation, gate):
        super().__init__()
        layers = nn.Conv2d(channels, squeezed, 1), activation(), nn.Conv2d(squeezed, channels, 1), gate()
        self.scale = nn.Sequential(nn.AdaptiveAvgPool2d(1), *layers)

    def forward(self, x):
        return self.scale(x) * x


class MobileBlock(nn.Module):
    """An inverted residual with an optional squeeze-and-excitation layer."""

    def __init__(self, before, wide, after, kernel, stride, activation, excitation):
        super().__init__()
        expand = [*conv_norm(before, wide, 1), activation(inplace=True)] if wide != before else []
        depthwise = *conv_norm(wide, wide, kernel, stride, groups=wide), activation(inplace=True)
        self.block = nn.Sequential(*expand, *depthwise, excitation or nn.Identity(), *conv_norm(wide, after, 1))
        self.has_shortcut = stride == 1 and before == after

    def forward(self, x):
        y = self.block(x)
        if self.has_shortcut:
            y += x
        return y


def pooled(*head):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), *head


def with_fan_out_init(model):
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out")
    return model


def mobilenet_v3_small(classes):
    """With 1,000 classes it has the stock model's 2,542,856 parameters."""
    layers, before = [*conv_norm(3, 16, 3, 2), nn.Hardswish(inplace=True)], 16
    for kernel, wide, after, squeezed, activation, stride in MOBILENET_V3_SMALL_BLOCKS:
        excitation = SqueezeExcitation(wide, squeezed, nn.ReLU, nn.Hardsigmoid) if squeezed else None
        layers.append(MobileBlock(before, wide, after, kernel, stride, activation, excitation))
        before = after
    head = pooled(nn.Linear(576, 1024), nn.Hardswish(inplace=True), nn.Dropout(0.2), nn.Linear(1024, classes))
    return with_fan_out_init(nn.Sequential(*layers, *conv_norm(before, 576, 1), nn.Hardswish(inplace=True), *head))


def efficientnet_b0(classes):
    """With 1,000 classes it has the stock model's 5,288,548 parameters. It has no stochastic depth."""
    layers, before = [*conv_norm(3, 32, 3, 2), nn.SiLU(inplace=True)], 32
    for expansion, kernel, after, repeats, first_stride in EFFICIENTNET_B0_STAGES:
        for stride in [first_stride] + [1] * (repeats - 1):
            excitation = SqueezeExcitation(before * expansion, before // 4, nn.SiLU, nn.Sigmoid)
            layers.append(MobileBlock(before, before * expansion, after, kernel, stride, nn.SiLU, excitation))
            before = after
    head = pooled(nn.Dropout(0.2), nn.Linear(1280, classes))
    return with_fan_out_init(nn.Sequential(*layers, *conv_norm(before, 1280, 1), nn.SiLU(inplace=True), *head))


class BasicBlock(nn.Module):
    def __init__(self, before, after, stride):
        super().__init__()
        first = *conv_norm(before, after, 3, stride), nn.ReLU(inplace=True)
        self.body = nn.Sequential(*first, *conv_norm(after, after, 3))
        self.shortcut = nn.Identity() if stride == 1 else nn.Sequential(*conv_norm(before, after, 1, stride))

    def forward(self, x):
        y = self.body(x)
        y += self.shortcut(x)
        return y.relu_()


def resnet_18(classes):
    """With 1,000 classes it has the stock model's 11,689,512 parameters."""
    layers, before = [*conv_norm(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)], 64
    for after in 64, 128, 256, 512:
        layers += BasicBlock(before, after, after // before), BasicBlock(after, after, 1)
        before = after
    return with_fan_out_init(nn.Sequential(*layers, *pooled(nn.Linear(512, classes))))


class EncoderBlock(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norm, self.projection = heads, nn.LayerNorm(width, 1e-6), nn.Linear(width, width)
        self.query_key_value = nn.Linear(width, 3 * width)
        layers = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width, 1e-6), *layers)

    def forward(self, x):
        parts = self.query_key_value(self.norm(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*parts.unbind())
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class VitTiny(nn.Module):
    """With 1,000 classes and at 224 px it has the 5,717,416 parameters of DeiT-Ti (Touvron et al., 2021)."""

    def __init__(self, classes, side_px):
        super().__init__()
        self.patches = nn.Conv2d(3, 192, 16, 16)
        self.class_token = nn.Parameter(0.02 * torch.randn(1, 1, 192))
        self.positions = nn.Parameter(0.02 * torch.randn(1, (side_px // 16) ** 2 + 1, 192))
        self.encoder = nn.Sequential(*(EncoderBlock(192, 3) for _ in range(12)), nn.LayerNorm(192, 1e-6))
        self.head = nn.Linear(192, classes)

    def forward(self, x):
        tokens = torch.cat([self.class_token.expand(x.shape[0], -1, -1), self.patches(x).flatten(2).transpose(1, 2)], 1)
        return self.head(self.encoder(tokens + self.positions)[:, 0])


def keyword_spotter(classes):
    """The DS-CNN of Zhang et al. (2017) at the size that MLPerf Tiny uses. It reads 49 frames of 10 MFCCs."""
    layers = [nn.Conv2d(1, 64, (10, 4), 2, (5, 1)), nn.BatchNorm2d(64), nn.ReLU(), nn.Dropout(0.2)]
    for _ in range(4):
        layers += *conv_norm(64, 64, 3, groups=64), nn.ReLU(), *conv_norm(64, 64, 1), nn.ReLU()
    return nn.Sequential(*layers, nn.Dropout(0.4), *pooled(nn.Linear(64, classes)))


IMAGE_MODELS = {
    "mobilenet_v2": lambda classes, _: MobileNetV2(classes),
    "mobilenet_v3_small": lambda classes, _: mobilenet_v3_small(classes),
    "efficientnet_b0": lambda classes, _: efficientnet_b0(classes),
    "resnet_18": lambda classes, _: resnet_18(classes),
    "vit_tiny": VitTiny,
}
NAMES = [*(f"{name}@{side_px}" for side_px in (96, 224) for name in IMAGE_MODELS), "keyword_spotter"]


def build(name, classes=12, rows=16):
    """Return the model and an example for a name such as "resnet_18@96", which gives the images' side in pixels."""
    torch.manual_seed(0)
    name, _, side_px = name.partition("@")
    if name == "keyword_spotter":
        model, x = keyword_spotter(classes), torch.randn(rows, 1, 49, 10)
    else:
        model, x = IMAGE_MODELS[name](classes, int(side_px)), torch.randn(rows, 3, int(side_px), int(side_px))
    return model, (x, torch.randint(classes, (rows,)))
