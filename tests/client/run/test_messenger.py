"""The guard's messenger polls fast only while an answer may be on its way."""

import math
import queue

from torch.distributed import HashStore

from meshkeeper.run._sharing.messenger import Messenger
from tests.support.waiting import wait_until


class Correspondent:
    name = "group"

    def __init__(self):
        self.exchanges = queue.SimpleQueue()

    def exchange(self, store):
        self.exchanges.put(None)
        return ()

    def wake(self):
        pass


def test_merging_a_group_is_no_news_but_a_peer_s_message_is():
    store, correspondent, quiet = HashStore(), Correspondent(), []
    messenger = Messenger(store, "guard", 0, 2)
    messenger.pause = lambda seconds: quiet.append(seconds) or 0.001
    try:
        for _ in range(2):
            messenger.add(correspondent)
            polls = len(quiet)
            wait_until(lambda polls=polls: len(quiet) > polls + 2)
        assert (correspondent.exchanges.qsize(), set(quiet)) == (1, {math.inf})
        store.add("guard/group/news/0", 1)
        wait_until(lambda: quiet[-1] < math.inf)
        assert correspondent.exchanges.qsize() == 2
    finally:
        messenger.close()
