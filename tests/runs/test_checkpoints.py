import errno
import shutil
import threading
import time

import numpy as np
import pytest

from jaxfourier import InputError, storage
from jaxfourier.errors import StorageError
from jaxfourier.runs.checkpoints import Checkpoints, RunState, orbax_items

WEIGHTS = {"weight": np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)}


def save(checkpoints, step):
    checkpoints.save(RunState(step, 1.5, 3), WEIGHTS, {"first": WEIGHTS, "second": WEIGHTS})


@pytest.fixture
def checkpoints(tmp_path):
    save(saved := Checkpoints(tmp_path / "checkpoints"), 5)
    return saved


def test_no_folder_is_renamed_as_a_mounted_bucket_could_not(checkpoints, monkeypatch):
    for name in ("os.rename", "shutil.move"):
        monkeypatch.setattr(name, lambda *_: pytest.fail("renamed"))
    save(checkpoints, 6)
    checkpoints.keep_only({6})
    assert storage.names_in(checkpoints.path) == ["6"]
    assert (checkpoints.path / "6/commit_success.txt").exists()


def test_a_half_deleted_checkpoint_does_not_count(checkpoints, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(storage, "remove", lambda _: (_ for _ in ()).throw(KeyboardInterrupt))
        checkpoints.keep_only(set())
    assert (checkpoints.path / "5").exists()
    assert checkpoints.steps() == []
    checkpoints.keep_only({5})
    assert storage.names_in(checkpoints.path) == []


def test_a_half_copied_checkpoint_is_never_read_as_something_else(checkpoints, tmp_path):
    whole, refused = shutil.copytree(checkpoints.path / "5", tmp_path / "whole"), 0
    for source in sorted(path for path in whole.rglob("*") if path.is_file()):
        if source.relative_to(whole).parts[0] == "optimizer":
            continue
        copy = checkpoints.path / "5" / source.relative_to(whole)
        copy.unlink()
        try:
            position, weights = checkpoints.restore_weights(5)
        except InputError:
            refused += 1
        else:
            assert position == RunState(5, 1.5, 3)
            np.testing.assert_array_equal(weights["weight"], WEIGHTS["weight"])
        shutil.copy(source, copy)
    assert refused >= 3


def test_a_changed_byte_is_noticed(checkpoints):
    position = checkpoints.path / "5/position/metadata"
    position.write_text(position.read_text().replace("1.5", "2.5"))
    with pytest.raises(InputError, match="checksum of its position"):
        checkpoints.restore(5)

    save(checkpoints, 5)
    path = max(checkpoints.path.glob("5/weights/*/d/*"), key=lambda at: at.stat().st_size)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        checkpoints.restore_weights(5)


def test_nothing_goes_on_writing_after_a_failed_save(checkpoints, monkeypatch):
    """The optimiser's item fails at once, while that of the weights has yet to be written."""
    serialize, ended = orbax_items._Arrays.serialize, threading.Event()

    class Commit:
        def __init__(self, folder):
            self.folder = folder

        def result(self, timeout=None):
            if self.folder.name == "optimizer":
                raise OSError(errno.ENOSPC, "No space left on device")
            time.sleep(0.3)
            self.folder.mkdir(parents=True, exist_ok=True)
            ended.set()

    async def failing(self, values, infos, args):
        return [*await serialize(self, values, infos, args), Commit(infos[0].parent_dir)]

    monkeypatch.setattr(orbax_items._Arrays, "serialize", failing)
    with pytest.raises(StorageError, match="No space left on device"):
        save(checkpoints, 6)
    assert ended.is_set()
    assert storage.names_in(checkpoints.path) == ["5", "6.incomplete"]
