"""Fourier transforms and complex arithmetic against PyTorch, with their gradients."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fedwatt_export import ExportError, export
from tests.support import zoo
from tests.support.blocks import Fn
from tests.support.steps import SideBySide
from tests.support.traced import assert_as_in_pytorch, converted, seeded

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
WINDOWS = torch.hann_window, torch.hamming_window, torch.blackman_window, torch.bartlett_window, torch.kaiser_window


def as_complex(x):
    return torch.complex(x[:, 0], x[:, 1])


# One stage, two, three, a prime radix, and a prime that is too large for a radix; each even and odd.
@slow
@pytest.mark.parametrize("length", [2, 15, 400, 441, 8192, 254, 401, 514])
def test_transforms_of_any_length(length):
    norm = seeded(length).choice(["forward", "backward", "ortho"])

    def transforms(x):
        z = as_complex(x)
        return torch.fft.rfft(x, norm=norm), torch.fft.irfft(z, length, norm=norm), torch.fft.ifft(z, norm=norm)

    assert_as_in_pytorch(transforms, torch.randn(3, 2, length))


TRANSFORMS = {
    "fft of a real signal": lambda x: (torch.fft.fft(x, 9, dim=2), torch.fft.ifft(x, 6)),
    "FNet": lambda x: torch.fft.fft2(x).real,
    "a filter in two dimensions": lambda x: torch.fft.irfft2(torch.fft.rfft2(x[:, 0]) * as_complex(x)[..., :4], (6, 7)),
    "Hermitian": lambda x: torch.fft.hfft(torch.fft.ihfft(x).conj()),
    "shifted": lambda x: torch.fft.fftshift(torch.fft.fft(as_complex(x)), -1) * torch.fft.fftfreq(7),
}


@slow
@pytest.mark.parametrize("name", TRANSFORMS)
def test_other_transforms(name):
    seeded(0)
    assert_as_in_pytorch(TRANSFORMS[name], torch.randn(3, 2, 6, 7))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=slow) for seed in range(1, 8))])
def test_stft(seed):
    pick = seeded(seed)
    n_fft, center, window = pick.randint(8, 140), pick.random() < 0.6, pick.choice([None, *WINDOWS])
    win_length = pick.choice([None, pick.randint(4, n_fft)])
    settings = {
        "hop_length": pick.choice([None, pick.randint(1, n_fft + 5)]),
        "pad_mode": pick.choice(["reflect", "constant", "replicate", "circular"]),
        "normalized": pick.random() < 0.5,
        "onesided": pick.choice([None, True, False]),
        "return_complex": pick.random() < 0.7,
        "align_to_window": None if center else pick.random() < 0.5,
    }

    def spectrum(x):
        values = window(win_length or n_fft) if window else None
        return torch.stft(x, n_fft, win_length=win_length, window=values, center=center, **settings)

    assert_as_in_pytorch(spectrum, torch.randn(3, pick.randint(150, 400)))


@slow
@pytest.mark.parametrize("seed", range(6))
def test_istft(seed):
    pick = seeded(seed)
    n_fft, center, onesided = pick.randint(8, 140), pick.random() < 0.6, pick.random() < 0.6
    win_length = pick.randint(n_fft // 2 + 2, n_fft) if center else n_fft
    hop, frames = pick.randint(1, win_length // 2), pick.randint(3, 9)
    settings = {
        "window": torch.hamming_window(win_length),
        "normalized": pick.random() < 0.5,
        "length": pick.choice([None, hop * (frames - 1) - 1, None if center else hop * frames + n_fft]),
        "return_complex": not onesided and pick.random() < 0.5,
    }
    assert_as_in_pytorch(
        lambda x: torch.istft(as_complex(x), n_fft, hop, win_length, center=center, **settings),
        torch.randn(3, 2, n_fft // 2 + 1 if onesided else n_fft, frames),
    )


@slow
@pytest.mark.parametrize("seed", range(6))
def test_unfold_and_padding(seed):
    pick = seeded(seed)
    amounts, mode = [pick.randint(0, 5) for _ in range(4)], ("reflect", "replicate", "circular")[seed % 3]
    settings = pick.choice([1, 2, 3, -1]), pick.randint(1, 6), pick.randint(1, 7)
    assert_as_in_pytorch(lambda x: F.pad(x, amounts, mode).unfold(*settings), torch.randn(3, 6, 7, 19))


@slow
@pytest.mark.parametrize("seed", range(4))
def test_frames_cut_by_as_strided(seed):
    pick = seeded(seed)
    size, step, count = pick.randint(1, 8), pick.randint(1, 5), pick.randint(1, 4)

    def frames(x):
        x = (x * 2, x[:, 0, 3:], x[..., ::2], x.mT.contiguous().mT)[seed]
        return x.as_strided((*x.shape[:-1], count, size), (*x.stride()[:-1], step * x.stride(-1), x.stride(-1)))

    assert_as_in_pytorch(frames, torch.randn(3, 2, 50))


@slow
@pytest.mark.parametrize("transform", [torch.fft.fftn, torch.fft.ifft2, lambda x: torch.fft.irfft(x, dim=0)])
def test_a_transform_along_the_batch_is_refused(tmp_path, transform):
    model = nn.Sequential(nn.Linear(4, 4), Fn(lambda x: x + transform(torch.cat([x, x])).abs().mean()))
    with pytest.raises(ExportError, match=r"layer '1' .*Fourier transform along the batch.*dim"):
        export(model, (torch.randn(8, 4), torch.arange(8) % 4), tmp_path / "bundle")


@slow
def test_as_strided_across_rows_is_refused(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), Fn(lambda x: x.as_strided((len(x), 2, 2), (2, 2, 1)).flatten(1)))
    with pytest.raises(ExportError, match=r"layer '1' .*as_strided"):
        export(model, (torch.randn(8, 4), torch.arange(8) % 4), tmp_path / "bundle")


@slow
@pytest.mark.parametrize("seed", range(3))
def test_a_filter_for_each_row(seed):
    pick = seeded(seed)
    before, after, taps, stride, padding, dilation = (pick.randint(1, 3) for _ in range(6))

    def filtered(x, filters):
        weight = filters.flatten(0, 1)
        return F.conv1d(x.flatten(0, 1)[None], weight, weight[:, 0, 0], stride, padding, dilation, x.shape[0])[0].view(
            x.shape[0], -1
        )

    assert_as_in_pytorch(filtered, torch.randn(3, before, 17), torch.randn(3, after, before, taps))


def changed_in_place(z, x):
    z = z.clone()
    z[:, 1] = 0
    z[:, :, 2:] *= x[:, :, 2:]
    z /= 3
    z.imag[:, 0] = x[:, 0]
    return z


ROTATIONS = torch.polar(torch.ones(4), torch.arange(4.0))
ARITHMETIC = {
    "parts": lambda z, x: (z.real * z.imag, z.conj().imag, torch.view_as_real(z).pow(2).sum(-1), z.angle(), z.sgn()),
    "products": lambda z, x: (z * x + 1j, z * z.conj() - x, (2 - 1j) * z / x, x / z, z / 2j, z * ROTATIONS),
    "functions": lambda z, x: (
        z**2,
        z**0.3,
        z**x,
        z ** z.conj(),
        z.sqrt(),
        z.log(),
        torch.exp(1j * x),
        torch.polar(x.abs(), z.real),
    ),
    "matrices": lambda z, x: (z @ z.mH, torch.einsum("bij,kj->bik", z, ROTATIONS.expand(2, 4))),
    "shapes": lambda z, x: (
        z.mT.flatten(1)[:, 1::2],
        torch.stack(z.chunk(2, 2)).mean(0),
        z[:, [2, 0]].flip(2),
    ),
    "selection": lambda z, x: (torch.where(x > 0, z, 0), F.pad(z, (1, 2)), torch.cat([z, x], 1), x.to(z.dtype) + z),
    "norms": lambda z, x: (torch.linalg.norm(z, dim=(1, 2)), F.l1_loss(z, z.flip(1)), z.sum(1).cumsum(1), z.std(1)),
    "in place": changed_in_place,
}


@slow
@pytest.mark.parametrize("name", ARITHMETIC)
def test_complex_arithmetic(name):
    seeded(0)
    inputs = torch.randn(3, 2, 3, 4), torch.randn(3, 3, 4)
    assert_as_in_pytorch(lambda parts, x: ARITHMETIC[name](as_complex(parts), x), *inputs)


@slow
def test_silence_has_pytorchs_gradient_and_the_real_bins_have_its_angle():
    def polar(x):
        spectrum = torch.fft.rfft(x)
        return spectrum.abs(), spectrum.abs() ** 2, spectrum.angle()

    seeded(0)
    assert_as_in_pytorch(polar, torch.cat([torch.zeros(1, 200), torch.randn(15, 200)]), tolerance=1e-4)


@slow
def test_a_long_transform_is_small_and_as_precise_as_pytorchs():
    def magnitude(x):
        return torch.stft(x, 2048, 441, window=torch.hann_window(2048, dtype=x.dtype), return_complex=True).abs()

    seeded(0)
    x = torch.sin(torch.arange(16_000) * 0.3) + 1e-4 * torch.randn(2, 16_000)  # most bins are 100 dB below the tone
    file = converted(lambda x: [magnitude(x)], [x])
    assert len(file) < 250_000  # one matrix for the whole transform would take 17 MB
    (ours,) = onnxruntime.InferenceSession(file).run(None, {"d0": x.numpy(), "d1": np.ones((2, 1), np.float32)})
    exact = magnitude(x.double()).log().numpy()
    assert np.abs(np.log(ours) - exact).mean() < 3 * np.abs(magnitude(x).log().numpy() - exact).mean()


def test_an_operator_without_a_complex_form_is_refused_with_its_layer(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), Fn(lambda x: (1j * x).tanh().imag))
    with pytest.raises(ExportError, match=r"layer '1' \(Fn\) needs the operator aten.tanh.* on complex numbers"):
        export(model, (torch.randn(8, 4), torch.arange(8) % 4), tmp_path / "bundle")


class SpectralFilter(nn.Module):
    """Mixes channels in the lowest bins, as a Fourier neural operator does, and returns a complex spectrum."""

    def __init__(self, weight):
        super().__init__()
        self.weight = nn.Parameter(weight)

    def forward(self, x):
        spectrum = torch.zeros(len(x), 2, 5, dtype=torch.complex64)
        low = torch.fft.rfft(x)[..., :3]
        spectrum[..., :3] = torch.einsum("bik,iok->bok", low, torch.view_as_complex(self.weight))
        return spectrum


def spectral_loss(spectrum, y):
    return (spectrum - torch.fft.rfft(F.pad(y, (-1, 1)))).abs().mean()


@slow
@pytest.mark.parametrize("runtime", ["onnx", "executorch"])
def test_complex_weights_train_as_pairs_of_real_ones(tmp_path, runtime):
    seeded(0)
    x, y = torch.randn(2, 8, 2, 8)
    SideBySide(tmp_path, SpectralFilter(torch.randn(2, 2, 3, 2)), (x, y), spectral_loss, runtime).assert_same(x, y)


def test_a_complex_parameter_is_refused_with_the_fix(tmp_path):
    model = SpectralFilter(torch.randn(2, 2, 3, dtype=torch.complex64))
    with pytest.raises(ExportError, match=r"weight is complex.*view_as_real"):
        export(model, tuple(torch.randn(2, 8, 2, 8)), tmp_path / "bundle", spectral_loss)


@slow
def test_devices_cache_a_front_end_that_has_no_weights(exported):
    assert [feature.shape for feature in exported("log_mel").manifest.prefix.features] == [(20, 26)]


@slow
def test_a_spectral_mask_trains_on_executorch(tmp_path):
    model, (x, y), loss_fn = zoo.build("denoiser")
    SideBySide(tmp_path, model, (x, y), loss_fn, "executorch").assert_same(x, y, atol=1e-3)
