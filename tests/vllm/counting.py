"""Methods for `--worker-extension-cls`, which count a worker's collectives."""

import contextlib
from collections import Counter

from engines import collectives


class Counting:
    def start_counting(self):
        self.counting = contextlib.ExitStack()
        self.counted = self.counting.enter_context(collectives())

    def stop_counting(self):
        self.counting.close()
        return dict(Counter(self.counted))
