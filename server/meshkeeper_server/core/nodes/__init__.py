"""Which node has which rank under `meshkeeper launch`, and when its workers restart.

A launch goes through rounds, and its stage is stored before any node hears of it:

    no launch ──► RUNNING ──► STOPPING ──► WAITING ──► RUNNING, in the next round
                     │            │           │
                     ▼            ▼           ▼
                  FINISHED      FAILED      FAILED

The first sign of a fault is rarely its cause: when a node dies, its peers' workers report broken
connections before anybody misses it. So any sign stops the round, but the round is judged only once
each of its nodes has stopped its workers or is gone.
"""
