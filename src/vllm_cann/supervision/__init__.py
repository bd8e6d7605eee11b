"""Ends a launch promptly, with a clear error, when one of its processes dies, stops or hangs.

Keep this file free of imports: the watchdog programs must load neither torch nor vLLM.
"""
