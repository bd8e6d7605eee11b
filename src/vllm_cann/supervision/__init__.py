"""Ending a launch soon and visibly when one of its processes dies, stops or waits for ever.

The watchdogs are programs of their own that import neither torch nor vLLM, so this file is empty.
"""
