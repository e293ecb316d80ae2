"""Outputs appear whole or not at all, and finished work is never thrown away."""

import os
import signal

import pytest

pytest.importorskip("filelock")
from statm_models.util.files import atomic, content_digest, expect_free, locked


def names(folder):
    return sorted(entry.name for entry in folder.iterdir())


def kill_while_writing(path):
    if (child := os.fork()) == 0:
        try:
            with atomic(path) as partial:
                partial.mkdir()
                os.kill(os.getpid(), signal.SIGKILL)
        finally:
            os._exit(1)
    os.waitpid(child, 0)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_the_next_writer_clears_what_a_killed_one_left(tmp_path):
    kill_while_writing(tmp_path / "out[1]")
    (tmp_path / ".out[1].4242.partial").touch()
    assert len(names(tmp_path)) == 3
    with atomic(tmp_path / "out[1]") as partial:
        partial.write_text("whole")
    assert names(tmp_path) == ["out[1]"]

    kill_while_writing(tmp_path / "other")
    with locked(tmp_path, "testing"):
        assert names(tmp_path) == [".lock", "out[1]"]


def test_two_writers_with_one_process_id_leave_each_other_alone(tmp_path):
    with atomic(tmp_path / "out") as first:
        first.write_text("first")
        with atomic(tmp_path / "out") as second, locked(tmp_path, "testing"):
            second.write_text("second")
        assert first.read_text() == "first"
    assert (tmp_path / "out").read_text() == "first"


@pytest.mark.parametrize("exists", [True, False])
def test_a_link_to_a_folder_is_written_through(exists, tmp_path):
    if exists:
        (tmp_path / "scratch").mkdir()
    (tmp_path / "out").symlink_to(tmp_path / "scratch")
    expect_free(tmp_path / "out")
    with atomic(tmp_path / "out") as partial:
        partial.mkdir()
        (partial / "result").touch()
    assert names(tmp_path / "out") == names(tmp_path / "scratch") == ["result"]


def test_work_is_kept_if_its_name_was_taken_meanwhile(tmp_path):
    def work():
        with atomic(tmp_path / "out") as partial:
            (partial / "ours").mkdir(parents=True)
            (tmp_path / "out/theirs").mkdir(parents=True)

    with pytest.raises(OSError, match=r"the result is in .*out-"):
        work()
    assert [names(tmp_path / name) for name in names(tmp_path)] == [["theirs"], ["ours"]]


def test_a_folder_that_cannot_be_replaced_is_refused_before_the_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileExistsError, match="name a new folder inside it"):
        expect_free(tmp_path)


def test_a_digest_follows_bytes_and_their_order_alone(tmp_path):
    def digest(*contents):
        files = [tmp_path / f"{len(names(tmp_path))}-{index}" for index in range(len(contents))]
        for file, content in zip(files, contents, strict=True):
            file.write_bytes(content)
        return content_digest(files)

    assert digest(b"ab", b"c") == digest(b"ab", b"c")
    assert len({digest(b"ab", b"c"), digest(b"a", b"bc"), digest(b"c", b"ab"), digest(b"ab", b"d")}) == 4
