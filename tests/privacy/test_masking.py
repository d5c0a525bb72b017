import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedwatt_coordinator.privacy.scaling import Scaling
from fedwatt_privacy.clipping import clip
from fedwatt_privacy.fixed_point import Contribution, to_mean, to_words
from fedwatt_privacy.masks import Stream
from fedwatt_wire.manifest import Tensor
from fedwatt_wire.privacy import MAX_SUM, Masking, Mechanism, Terms
from fedwatt_wire.schema import SchemaError
from tests.support.masking import MaskedRun, model

KEEPERS = (f"k:{'ab' * 32}",)
BUFFERS = Tensor("bn.running_var", (), "float32", (3,)), Tensor("bn.num_batches_tracked", (), "int64", ())


def test_a_stream_is_aes_256_in_counter_mode_however_it_is_cut():
    whole, parts, stream = np.zeros(100_000, np.uint32), np.zeros(100_000, np.uint32), Stream(bytes(32))
    Stream(bytes(32)).add_to(whole)
    for part in np.split(parts, [1, 7, 40_000]):
        stream.add_to(part)
    assert (whole == parts).all()
    assert whole[:4].tobytes().hex() == "dc95c078a2408989ad48a21492842087"  # AES-256 of a zero block under a zero key


def test_the_unmasked_mean_is_the_plain_one_with_its_weights_staleness_buffers_and_loss(tmp_path):
    rng, manifest = np.random.default_rng(0), model((300, 200), (), (7,), buffers=BUFFERS)
    run, received = MaskedRun(tmp_path, manifest, scale=2**14, by_examples=True), [np.float32([1, 2, 77_000]), 5]
    examples, stalenesses, sent = np.array([20, 3000, 150, 9]), np.array([0, 3, 0, 1]), []
    for count, staleness in zip(examples.tolist(), stalenesses.tolist(), strict=True):
        changes = [np.asarray(rng.normal(0, 0.01, each.shape), np.float32) for each in manifest.parameters]
        changes += [rng.random(3, np.float32), np.array(10)]
        sent.append(Contribution(changes, received, count, float(rng.random()), staleness))
    uploads = [run.upload(f"d{number}", given=each) for number, each in enumerate(sent)]
    mean = to_mean(manifest, run.terms, run.unmasked(1, uploads), [np.zeros(3, np.float32), np.array(40)])

    shares = examples / examples.sum()
    for index, tensor in enumerate(manifest.parameters):
        plain = sum(f * each.changes[index] for f, each in zip(shares / np.sqrt(1 + stalenesses), sent, strict=True))
        assert mean.delta[tensor.name] == pytest.approx(plain, abs=len(sent) / 2**15 / examples.sum() + 1e-8)
    assert mean.buffers[0] == pytest.approx(received[0] + shares @ [each.changes[3] for each in sent], 1e-6)
    assert (mean.buffers[1], mean.examples) == (50, examples.sum())
    assert mean.loss == pytest.approx(shares @ [each.loss for each in sent])
    for (_, words), each in zip(uploads, sent, strict=True):  # alone, an upload is uniform and unrelated to its update
        assert abs(words.mean() / 2**32 - 0.5) < 0.01
        assert abs(np.corrcoef(words[:60_000].view(np.int32), each.changes[0].ravel())[0, 1]) < 0.03


@given(st.floats(-30, 37), st.integers(1, 10**8), st.integers(2, 10_000))
def test_a_full_sum_of_the_largest_updates_does_not_wrap(exponent, examples, devices):
    manifest, terms = model((2,)), Terms(masking=Masking(KEEPERS, 2, devices, 2**12, by_examples=True))
    words = np.concatenate(
        [*to_words(manifest, terms, Contribution([np.float32([10**exponent, -1e-3])], (), examples))]
    )
    assert np.abs(words.astype(np.int64) * devices).max() <= MAX_SUM


def test_an_update_too_large_for_its_weight_counts_for_less_but_keeps_its_values():
    manifest, terms = model((2,)), Terms(masking=Masking(KEEPERS, 2, 2100, 2**12, by_examples=True))
    words = np.concatenate([*to_words(manifest, terms, Contribution([np.float32([0.5, -90])], (), 60_000))])
    assert to_mean(manifest, terms, words * 2100, []).delta["p0"] == pytest.approx([0.5, -90], 1e-3)


@settings(max_examples=50)
@given(st.integers(0, 99), st.floats(-20, 37), st.floats(1e-9, 1e9), st.integers(1, MAX_SUM), st.integers(1, 50_000))
def test_neither_clipping_nor_rounding_leaves_an_update_above_the_norm(seed, exponent, clip_norm, scale, size):
    changes = [np.float32(np.random.default_rng(seed).normal(size=size) * 10**exponent), np.array(1e-3, np.float32)]
    before = np.linalg.norm(np.append(*changes).astype(float))
    clip(changes, clip_norm)
    assert np.linalg.norm(np.append(*changes).astype(float)) == pytest.approx(min(before, clip_norm), 2e-6)
    terms = Terms(clip_norm, Mechanism(1, 1, 1, 1), Masking(KEEPERS, 2, 2, scale))
    words = np.concatenate([*to_words(model((size,), ()), terms, Contribution(changes))])
    assert np.linalg.norm(words.astype(float)) <= scale


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_cannot_switch_clipping_off(value):
    changes = [np.float32([value, 3]), np.float32([3, 3])]
    clip(changes, 0.01)
    assert not np.any(changes)


def test_noise_too_large_to_cover_the_low_bits_of_a_sum_is_refused():
    with pytest.raises(SchemaError, match="more noise than fits"):
        Terms(1, Mechanism(1e7, 1, 1, 1), Masking(KEEPERS, 2, 2, MAX_SUM))


@pytest.mark.parametrize("devices", [2, 100, 10_000])
def test_the_scale_makes_room_once_an_update_has_counted_for_less(devices):
    manifest, masking = model((1,)), Masking(KEEPERS, 2, devices, 2**12, by_examples=True)
    terms, scaling = Terms(masking=masking), Scaling(masking)
    for lowered in 1, 0:
        large, small = (
            Contribution([np.float32([size])], (), 100, scale=scaling.scale) for size in (3e3 / devices, 1e-3)
        )
        words = [np.concatenate([*to_words(manifest, terms, each)]) for each in (large, small)]
        scaling.observe(mean := to_mean(manifest, terms, words[0] + (devices - 1) * words[1], []))
        assert mean.lowered == lowered


def test_one_upload_that_does_not_match_its_ticket_shows_in_the_sum(tmp_path):
    run = MaskedRun(tmp_path, model((50,)))
    uploads = [run.upload(name) for name in "abc"]
    uploads[0] = uploads[0][0], run.upload("a")[1]
    assert to_mean(run.manifest, run.terms, run.unmasked(1, uploads), []) is None
