"""The guard's messenger reads a correspondent's keys only when there is news."""

import queue

from torch.distributed import HashStore

from meshkeeper.run._sharing.messenger import Messenger


class Correspondent:
    name = "group"

    def __init__(self):
        self.counts = queue.SimpleQueue()

    def exchange(self, store, count):
        self.counts.put(count)


def test_merging_a_group_is_no_news_but_a_peer_s_message_is():
    store, correspondent = HashStore(), Correspondent()
    messenger = Messenger(store, "guard", 0, 2)
    try:
        messenger.add(correspondent)
        messenger.flush()
        assert correspondent.counts.empty()
        store.add("guard/group", 1)
        assert correspondent.counts.get(timeout=30) == 1
        messenger.flush()
        assert correspondent.counts.empty()
    finally:
        messenger.close()
