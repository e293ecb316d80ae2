import pytest
import torch

from statm_kernels import time_space_attention
from statm_kernels.__main__ import main
from statm_kernels.diagnostics import tune
from statm_kernels.runtime import tuning

CASE = {"dtype": "bfloat16", "slots": 16, "head_dim": 32, "row_bytes": 64, "streams": True}
QUESTION = tuning.Question("time_space_forward", tuple(sorted(CASE.items())))


@pytest.fixture
def table(tmp_path, monkeypatch):
    """The path of a user's table, which look-ups read as they do once a GPU is in use."""
    path = tmp_path / "table.toml"
    path.touch()
    monkeypatch.setenv("STATM_LAUNCH_TABLE", str(path))
    if torch.cuda.is_available():
        torch.cuda.init()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    with tuning.forcing({}):  # so that no plan outlives the table
        yield path


def answer(**changes):
    return tuning.lookup(QUESTION.name, **CASE | changes)


def test_the_first_matching_row_answers():
    assert answer(dtype=torch.bfloat16) == {"rows": 1, "depth": 4, "warps": 1, "stream_space": True}
    assert answer(slots=64) == {"rows": 8, "depth": 4, "warps": 4}
    with pytest.raises(LookupError, match="no row of nothing"):
        tuning.lookup("nothing")


def test_a_users_table_overrules_only_the_cases_that_it_names(table):
    default, first, second, *_ = tuning.alternatives(QUESTION)
    for settings in (first, second):
        tuning.update_table(table, QUESTION, settings)
        assert answer() == settings
    assert table.read_text().count("[[") == 1
    assert answer(dtype="float16") == default


def test_settings_that_the_kernels_do_not_take_are_passed_over(table):
    tuning.update_table(table, QUESTION, {"rows": 3})
    assert answer() == tuning.alternatives(QUESTION)[0]


@pytest.mark.parametrize("text", ["[[time_space_forward]\n", "time_space_forward = 3", "[[time_space_forward]]\n"])
def test_a_damaged_table_is_named_and_kept(table, text):
    table.write_text(text)
    with pytest.raises(ValueError, match=r"table\.toml: is not a launch table"):
        answer()
    with pytest.raises(ValueError, match="is not a launch table"):
        tuning.update_table(table, QUESTION, {"rows": 2})
    assert table.read_text() == text


@pytest.mark.skipif(torch.cuda.is_available(), reason="is about a machine with no GPU")
def test_tune_without_a_gpu_says_so(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["tune"])
    assert "finds no CUDA GPU" in capsys.readouterr().err


def one_call(*_):
    q, ring = torch.randn(1, 3, 1, 32).cuda().bfloat16(), torch.randn(1, 2, 3, 1, 32).cuda().bfloat16()
    return [lambda: time_space_attention(q, ring, ring, q, q, q)]


@pytest.mark.gpu
def test_tune_writes_the_fastest_settings_and_later_calls_use_them(table, monkeypatch, capsys):
    (call,) = one_call()

    def third_is_fastest(calls):
        results = [call() for call in calls]
        return [0.5 if index == 2 else 1.0 for index in range(len(results))]

    before = call()
    monkeypatch.setitem(tune.WORKLOADS, "time_space", one_call)
    monkeypatch.setattr(tune, "gpu_worker_count", lambda device: 2)
    monkeypatch.setattr(tune, "_seconds", third_is_fastest)
    main(["tune", "--only", "time_space", "--precision", "bfloat16", "--batch", "1"])
    assert "2.00x the default" in capsys.readouterr().out
    assert answer() == tuning.alternatives(QUESTION)[2]
    with tuning.forcing({}) as asked:
        torch.testing.assert_close(call(), before, atol=0.02, rtol=0.02)
    assert QUESTION in asked
