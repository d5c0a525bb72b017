"""What a device keeps between tasks, what it fetches again, and what it holds in memory."""

import os
from collections import Counter
from dataclasses import replace
from random import Random

import numpy as np
import pytest

from fedwatt_agent.runtimes.errors import UnusableError
from fedwatt_agent.runtimes.selection import RuntimeSelection
from fedwatt_agent.service.cache import Cache
from fedwatt_agent.service.download import Downloader
from fedwatt_wire.files import blob_of
from fedwatt_wire.frozen import Location, blobs_of, load_frozen, locations
from fedwatt_wire.manifest import FROZEN_FILE, MANIFEST_FILE, WEIGHTS_FILE
from fedwatt_wire.messages import CHUNK_BYTES, Assign, LocalConfig
from fedwatt_wire.transfer import Outbound, PartialFile, Receiver


def fetch(bundle, cache):
    """Download a session's files. Return the bytes that were sent, by hash."""
    manifest = bundle.manifest
    served = locations(manifest, bundle.folder)
    served[bundle.manifest_blob.sha256] = Location(bundle.manifest_blob, bundle.folder / MANIFEST_FILE)
    assign = Assign("run", "s", 0, bundle.manifest_blob, manifest.files[WEIGHTS_FILE], LocalConfig(), 0, 60)
    downloader, outbound, sent = (
        Downloader(assign, cache, RuntimeSelection(1, "onnx"), lambda *_: None),
        Outbound(),
        Counter(),
    )
    while not downloader.is_complete:
        for want in downloader.wants(0.0):
            outbound.add("device", want, *served[want.sha256])
        _, chunk = outbound.pop()
        sent[chunk.sha256] += len(chunk.data)
        downloader.accept(chunk, 0.0)
    return sent


@pytest.mark.parametrize("name", ["frozen_base", "frozen_base_int8"])
def test_frozen_tensors_outlast_another_task_and_a_restart_and_only_a_damaged_one_is_fetched_again(
    tmp_path, exported, mlp_bundle, name
):
    bundle = exported(name)
    tensors = blobs_of(bundle.manifest, [FROZEN_FILE])
    sent = fetch(bundle, Cache(tmp_path))
    assert all(sent[blob.sha256] == blob.size_bytes for blob in tensors)
    fetch(mlp_bundle, cache := Cache(tmp_path))
    assert fetch(bundle, cache).keys() == {bundle.manifest.files[WEIGHTS_FILE].sha256}
    cache.path(tensors[0]).write_bytes(bytes(tensors[0].size_bytes))
    assert fetch(bundle, cache) == {tensors[0].sha256: tensors[0].size_bytes}
    # The runtime passes its known-answer test on these files.
    RuntimeSelection(1, provider="cpu").open(
        "onnx", bundle.manifest, "sgd", lambda file: cache.path(bundle.manifest.files[file])
    )


def test_a_process_holds_one_copy_of_the_frozen_tensors(tmp_path, exported):
    bundle = exported("frozen_base")
    fetch(bundle, Cache(tmp_path))
    for folder in tmp_path, bundle.folder:
        first, second = (load_frozen(bundle.manifest, folder) for _ in range(2))
        assert all(map(np.shares_memory, first, second))
        assert all(map(np.array_equal, first, bundle.frozen()))


def test_a_bundle_without_hashes_is_fetched_and_read_whole(tmp_path, awkward_bundle):
    manifest = replace(awkward_bundle.manifest, frozen_hashes=())
    [whole] = blobs_of(manifest, [FROZEN_FILE])
    Cache(tmp_path).path(whole).write_bytes((awkward_bundle.folder / FROZEN_FILE).read_bytes())
    assert all(map(np.array_equal, load_frozen(manifest, tmp_path), awkward_bundle.frozen()))


def test_the_least_recently_used_files_go_first_and_pinned_ones_never(tmp_path):
    contents = [bytes([index]) * 300_000 for index in range(5)]
    a, b, c, d, e = blobs = list(map(blob_of, contents))

    def use(cache, *needed):
        """Run a session that needs these files, and return all that the cache then holds."""
        cache.make_room(needed, working_bytes=50_000)
        for blob in needed:
            if not cache.has(blob):
                cache.partial_path(blob).write_bytes(contents[blobs.index(blob)])
                cache.add(blob)
        return {blob for blob in blobs if cache.path(blob).exists()}

    cache = Cache(tmp_path, max_disk_mb=1)
    assert [use(cache, blob) for blob in (a, b, c, a, d)][-1] == {a, c, d}
    cache.pin("final", [c])
    cache = Cache(tmp_path, max_disk_mb=1)
    assert use(cache, e) == {c, d, e}
    with pytest.raises(UnusableError, match="final models; raise --max-disk-mb"):
        use(cache, a, b, d)
    assert use(cache, e) == {c, d, e}
    derived = tmp_path / f"{'0' * 64}.rows"
    assert not cache.reserve(derived, 400_000) and cache.path(d).exists()
    assert cache.reserve(derived, 300_000) and not cache.path(d).exists()


def stored(cache, content):
    cache.partial_path(blob := blob_of(content)).write_bytes(content)
    cache.add(blob)
    return blob


def test_old_weights_do_not_pile_up_on_a_device_that_restarts_for_each_session(tmp_path):
    contents = [bytes([version]) * 100 for version in range(3)]
    for content in contents:
        (cache := Cache(tmp_path)).replace_weights(blob_of(content))
        stored(cache, content)
    assert [cache.has(blob_of(content)) for content in contents] == [False, False, True]


def test_a_base_that_the_final_model_shares_is_evicted_last(tmp_path):
    cache = Cache(tmp_path / "cache", max_disk_mb=1)
    base, other = (stored(cache, bytes([index]) * 400_000) for index in range(2))
    os.link(cache.path(base), tmp_path / "final")
    cache.make_room([], working_bytes=400_000)
    assert cache.has(base) and not cache.has(other)


@pytest.mark.parametrize("lost_share", [0, 0.2])
def test_many_small_files_take_few_round_trips_and_survive_losses(tmp_path, lost_share):
    random = Random(0)
    contents = [random.randbytes(size) for size in (3 * CHUNK_BYTES + 1, *range(100, 300))]
    (source := tmp_path / "source").write_bytes(b"".join(contents))
    offsets = np.cumsum([0, *map(len, contents)]).tolist()
    served = {
        blob.sha256: Location(blob, source, at) for blob, at in zip(map(blob_of, contents), offsets, strict=False)
    }
    files = [PartialFile(location.blob, tmp_path / sha256) for sha256, location in served.items()]
    receiver, outbound, round_trips = Receiver(files), Outbound(), 0
    while not receiver.is_complete:
        round_trips += 1
        now_s = round_trips * 0.05
        for want in receiver.wants(now_s):
            outbound.add("device", want, *served[want.sha256])
        while outbound:
            _, chunk = outbound.pop()
            if random.random() >= lost_share:
                receiver.accept(chunk, now_s)
    assert [file.path.read_bytes() for file in files] == contents
    assert all(file.is_intact() for file in files)
    assert lost_share or round_trips < 12
