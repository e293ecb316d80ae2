import math
import os
import time
from functools import partial

import pytest

from statm_kernels.diagnostics.workers import Workers


def spin():
    while True:
        time.sleep(0.01)


def test_a_crash_or_an_endless_call_costs_no_other_call():
    with Workers(2, int) as workers:
        assert None not in workers.warm_up([partial(os._exit, 1), os.getpid, partial(int, "x"), os.getpid], math.inf)
        before = [workers.call(worker, os.getpid) for worker in range(2)]
        assert workers.warm_up([spin, spin, os.getpid], time.time() + 0.5) == [None] * 3
        assert [workers.call(worker, os.getpid) for worker in range(2)] == before
        with pytest.raises(ValueError, match="invalid literal"):
            workers.call(0, partial(int, "x"))
        assert workers.call(0, os.getpid) not in before
