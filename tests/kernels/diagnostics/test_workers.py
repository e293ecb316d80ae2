import os
import time
from functools import partial

import pytest

from statm_kernels.diagnostics.workers import Workers


def mark():
    os.environ["IS_WARM"] = "yes"


def test_a_crash_or_an_error_costs_no_other_call():
    with Workers(1, int) as workers:
        assert workers.warm_up([mark, partial(os._exit, 1), partial(int, "x")]) == [0, 0, 0]
        assert workers.call(0, partial(os.getenv, "IS_WARM")) == "yes"
        with pytest.raises(ValueError, match="invalid literal"):
            workers.call(0, partial(int, "x"))
        assert workers.call(0, partial(os.getenv, "IS_WARM")) is None


def test_a_call_that_outlasts_the_deadline_ends_with_its_process():
    with Workers(1, int) as workers:
        before = workers.call(0, os.getpid)
        assert workers.warm_up([partial(time.sleep, 1e6), mark], time.time() + 0.5) == [None, None]
        assert workers.call(0, os.getpid) != before
